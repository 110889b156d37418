package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWebhookSecretsAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	short, full := "whsec_"+strings.Repeat("a", 43)+"=", "whsec_"+strings.Repeat("b", 64)
	long := "whsec_" + strings.Repeat("c", 86) + "=="
	for text, want := range map[string][]string{
		short + ", " + full + ",":                      {short, full},
		"'" + short + "'\r\n" + full + " \r\n":         {short, full},
		`"` + full + `" "` + short + `"`:               {full, short},
		full + "\n" + short[6:]:                        {full, short[6:]},
		long[:70] + "\n" + long[70:] + "\n" + short:    {long, short}, // openssl rand -base64 64
		long[:70] + " " + long[70:]:                    {long},        // the same through echo
		`"` + long[:82] + "\r\n" + long[82:] + "\"\n":  {long},        // base64
		long[6:70] + "\n" + long[70:] + "," + long[6:]: {long[6:], long[6:]},
	} {
		assert.Equal(t, want, splitSecrets(text), "%q", text)
	}
}
