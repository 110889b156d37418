package metrics

import (
	"errors"
	"log/slog"
	"net/http/httptest"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOutboxesThatAreNotServedShowAsDown(t *testing.T) {
	odd := "shop/a \"b\"\\\n"
	for _, c := range []struct {
		several  bool
		outboxes []Outbox
		want     []string
	}{
		{true, []Outbox{{Name: odd}}, []string{"destination", "mail", "outbox", odd}},
		{false, []Outbox{{Name: odd}}, []string{"destination", "mail"}},
		{false, nil, []string{"destination", "mail"}},
	} {
		server := httptest.NewServer(Many{
			Outboxes: func() []Outbox { return c.outboxes }, Destinations: []string{"mail"}, Several: c.several,
			Process: prometheus.NewRegistry(), Log: slog.Default(),
		}.Handler())
		t.Cleanup(server.Close)
		response, err := server.Client().Get(server.URL)
		require.NoError(t, err)
		assert.True(t, response.Uncompressed, "it came compressed")
		parser := expfmt.NewTextParser(model.UTF8Validation)
		scraped, err := parser.TextToMetricFamilies(response.Body)
		require.NoError(t, errors.Join(err, response.Body.Close()))
		require.Len(t, scraped, 2)
		for _, name := range []string{"database_up", "backlog_up"} {
			series := scraped["outbox_relay_"+name].GetMetric()
			require.Len(t, series, 1)
			var labels []string
			for _, pair := range series[0].GetLabel() {
				labels = append(labels, pair.GetName(), pair.GetValue())
			}
			assert.Equal(t, c.want, labels)
			assert.Zero(t, series[0].GetGauge().GetValue())
		}
	}
}
