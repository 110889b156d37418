package awslogin

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRegionOf(t *testing.T) {
	for host, want := range map[string]string{
		"db.abc.eu-west-1.rds.amazonaws.com":                         "eu-west-1",
		"DB.cluster-abc.US-GOV-WEST-1.rds.amazonaws.com.":            "us-gov-west-1",
		"db.abc.rds.cn-north-1.amazonaws.com.cn":                     "cn-north-1",
		"b-1.my-cluster-2.abc.c2.kafka.us-east-2.amazonaws.com:9098": "us-east-2",
		"boot-abc.c1.kafka-serverless.ap-southeast-2.amazonaws.com":  "ap-southeast-2",
		"db.eu-west-1.example.com":                                   "",
		"127.0.0.1":                                                  "",
	} {
		assert.Equal(t, want, RegionOf(host), host)
	}
}

func TestARolesKeysAreKeptUntilShortlyBeforeTheyExpire(t *testing.T) {
	var issued atomic.Int64
	role := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		n, life := issued.Add(1), time.Hour
		if n == 1 {
			life = 30 * time.Second
		}
		fmt.Fprintf(w, `{"AccessKeyId":"dummy%d","SecretAccessKey":"dummy","Token":"dummy","Expiration":%q}`, n, time.Now().Add(life).Format(time.RFC3339))
	}))
	defer role.Close()
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", os.DevNull)
	t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role.URL)

	var account Account
	for _, key := range []string{"dummy1", "dummy2", "dummy2"} {
		token, err := account.MSKToken(t.Context(), "eu-west-1")
		require.NoError(t, err)
		signed, err := base64.RawURLEncoding.DecodeString(token)
		require.NoError(t, err)
		assert.Contains(t, string(signed), "X-Amz-Credential="+key)
	}
}
