// Package awslogin signs the tokens with which an AWS identity logs in to MSK and RDS.
package awslogin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-msk-iam-sasl-signer-go/signer"
	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	rds "github.com/aws/aws-sdk-go-v2/feature/rds/auth"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/pgurl"
	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

// Account is the identity that the SDK finds in its usual places. The zero value
// is ready, and looks for nothing until a token is needed.
type Account struct {
	loaded atomic.Pointer[aws.Config]
}

// MSKToken signs a new token. An empty region means the SDK's.
func (a *Account) MSKToken(ctx context.Context, region string) (string, error) {
	keys, region, err := a.keys(ctx, region)
	if err != nil {
		return "", err
	}
	token, _, err := signer.GenerateAuthTokenFromCredentialsProvider(ctx, region, keys)
	return token, err
}

// LogInToRDS has one connection log in with a new token, unless it has a password.
func (a *Account) LogInToRDS(conn *pgx.ConnConfig) {
	if HasPassword(conn) {
		return
	}
	pgurl.UseTokens(&conn.Config, func(ctx context.Context, host string, port uint16, user string) (string, error) {
		keys, region, err := a.keys(ctx, RegionOf(host))
		if err != nil {
			return "", err
		}
		return rds.BuildAuthToken(ctx, net.JoinHostPort(host, strconv.Itoa(int(port))), region, user, keys)
	})
}

// HasPassword does not count PGPASSWORD, which is for no address in particular.
func HasPassword(conn *pgx.ConnConfig) bool {
	return conn.Password != "" && conn.Password != os.Getenv("PGPASSWORD")
}

// SentToken reports whether a connection that failed had an RDS token for a password.
func SentToken(err error) bool {
	failed, ok := errors.AsType[*pgconn.ConnectError](err)
	return ok && strings.Contains(failed.Config.Password, "X-Amz-Signature=")
}

var regionInHost = regexp.MustCompile(`\.([a-z]{2}(?:-[a-z]+)+-\d+)(?:\.rds)?\.amazonaws\.com(?:\.cn)?\.?(?::\d+)?$`)

// RegionOf returns the region in the name of an MSK or RDS host, or "".
func RegionOf(host string) string {
	if match := regionInHost.FindStringSubmatch(strings.ToLower(host)); match != nil {
		return match[1]
	}
	return ""
}

func (a *Account) keys(ctx context.Context, region string) (aws.CredentialsProvider, string, error) {
	account, err := a.load(ctx, region)
	if err != nil {
		return nil, "", remedy.With(fmt.Errorf("the AWS settings cannot be read: %w", err), "Correct the AWS_* variables, or the profile that they name.")
	}
	if region = cmp.Or(region, account.Region); region == "" {
		a.loaded.Store(nil)
		return nil, "", remedy.With(errors.New("no AWS region is set, and the host's name has none"), "Set AWS_REGION.")
	}
	keys, err := account.Credentials.Retrieve(ctx)
	// The SDK reads its files only once, though keys may come into them later, or be replaced.
	if err != nil && ctx.Err() == nil || strings.HasPrefix(keys.Source, "SharedConfigCredentials") {
		a.loaded.Store(nil)
	}
	if err != nil {
		// Only the text, since pgx puts an error of its own in the place of any timeout.
		return nil, "", remedy.With(errors.New("no AWS credentials: "+err.Error()),
			"Give the relay an AWS role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
	}
	return credentials.StaticCredentialsProvider{Value: keys}, region, nil
}

// load takes a region for the SDK's own requests, in case it has none.
func (a *Account) load(ctx context.Context, region string) (*aws.Config, error) {
	if account := a.loaded.Load(); account != nil {
		return account, nil
	}
	account, err := config.LoadDefaultConfig(ctx, config.WithDefaultRegion(region),
		// The SDK fetches credentials with no deadline of its own.
		config.WithHTTPClient(awshttp.NewBuildableClient().WithTimeout(10*time.Second)),
		// A token dies with the keys that signed it.
		config.WithCredentialsCacheOptions(func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = time.Minute }))
	if err != nil {
		return nil, err
	}
	if a.loaded.CompareAndSwap(nil, &account) {
		return &account, nil
	}
	return cmp.Or(a.loaded.Load(), &account), nil
}
