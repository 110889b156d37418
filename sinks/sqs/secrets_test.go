package sqs

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/stretchr/testify/require"
)

func TestErrorsQuoteNoCredentials(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusForbidden)
		_, _ = fmt.Fprintf(w, `{"__type": "SignatureDoesNotMatch", "message": "No match.\nThe Canonical String is\nx-amz-security-token:%s"}`,
			r.Header.Get("X-Amz-Security-Token"))
	}))
	defer server.Close()
	for want, failure := range map[string]error{"No match": nil, "parse failed": errors.New("parse failed of process output: hunter2")} {
		s, err := New(Config{AWS: aws.Config{Region: "dummy", BaseEndpoint: &server.URL,
			Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
				return aws.Credentials{AccessKeyID: "dummy", SecretAccessKey: "dummy", SessionToken: "hunter2"}, failure
			}),
		}})
		require.NoError(t, err)
		err = s.Ready(t.Context())
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
		require.NoError(t, s.Close())
	}
}
