package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/awslogin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/kafkaauth"
	"github.com/outboxrelay/outbox-relay/internal/oauth"
	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

// KafkaLogin is the part of kafkaSettings that says how to encrypt and log in.
// Reflection fills only an exported one.
type KafkaLogin struct {
	TLS      config.Bool `envconfig:"RELAY_KAFKA_TLS" desc:"Encrypt connections. Unset, it is true with a TLS file or aws-msk-iam."`
	CAFile   config.Text `envconfig:"RELAY_KAFKA_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust in place of the system's."`
	CertFile config.Text `envconfig:"RELAY_KAFKA_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_KAFKA_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`

	Mechanism config.Choice `envconfig:"RELAY_KAFKA_SASL_MECHANISM" scope:"login" oneof:"plain,scram-sha-256,scram-sha-512,oauthbearer,aws-msk-iam" desc:"How to log in. Unset, there is no login."`
	Username  config.Secret `envconfig:"RELAY_KAFKA_SASL_USERNAME" scope:"login" expect:"a user name" desc:"Required with plain and scram."`
	Password  config.Secret `envconfig:"RELAY_KAFKA_SASL_PASSWORD" scope:"login" expect:"a password" desc:"Required with plain and scram."`

	Token        config.Secret `envconfig:"RELAY_KAFKA_OAUTH_TOKEN" scope:"login" expect:"an access token" desc:"For oauthbearer, in place of a token URL. Its file is read for each login."`
	TokenURL     config.Text   `envconfig:"RELAY_KAFKA_OAUTH_TOKEN_URL" scope:"login,address" expect:"an https:// or http:// URL" desc:"For oauthbearer: where to get tokens by client credentials."`
	ClientID     config.Secret `envconfig:"RELAY_KAFKA_OAUTH_CLIENT_ID" scope:"login" expect:"a client id" desc:"Required with a token URL."`
	ClientSecret config.Secret `envconfig:"RELAY_KAFKA_OAUTH_CLIENT_SECRET" scope:"login" expect:"a client secret" desc:"Required with a token URL."`
	Scope        config.List   `envconfig:"RELAY_KAFKA_OAUTH_SCOPE" scope:"login" expect:"scopes" desc:"Asked of the token URL."`
	Audience     config.Text   `envconfig:"RELAY_KAFKA_OAUTH_AUDIENCE" scope:"login" expect:"an audience" desc:"Asked of the token URL."`
	IssuerCAFile config.Text   `envconfig:"RELAY_KAFKA_OAUTH_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust for the token URL, in place of the system's."`
	Extensions   config.List   `envconfig:"RELAY_KAFKA_OAUTH_EXTENSIONS" scope:"login" expect:"name=value pairs" desc:"Sent with the token, such as Confluent Cloud's logicalCluster and identityPoolId."`

	Region config.Text `envconfig:"RELAY_KAFKA_AWS_REGION" scope:"login" expect:"a region such as eu-west-1" desc:"For aws-msk-iam. Unset, it comes from the brokers' names, or else from AWS_REGION."`
}

func (s *kafkaSettings) checkLogin() error {
	_, err := s.login()
	return errors.Join(err, s.checkUnused())
}

// setting is a variable of any type.
type setting interface {
	Name() string
	IsSet() bool
	IsOwn() bool
}

// checkUnused refuses what the chosen login would ignore, unless it was set for other destinations.
func (s *kafkaSettings) checkUnused() error {
	var problems []error
	refuse := func(used bool, decider setting, needs string, variables ...setting) {
		for _, v := range variables {
			if !used && v.IsSet() && (v.IsOwn() || !decider.IsOwn()) {
				problems = append(problems, fmt.Errorf("%s is set: expected it only with %s", v.Name(), needs))
			}
		}
	}
	mechanism, is := s.Mechanism.Value, s.Mechanism.Name()+"="
	if mechanism == "" && s.Mechanism.IsSet() {
		return nil // Load has reported it
	}
	bearer, msk := mechanism == kafkaauth.OAuthBearer, mechanism == kafkaauth.MSKIAM
	client := []setting{&s.TokenURL, &s.ClientID, &s.ClientSecret, &s.Scope, &s.Audience}
	refuse(!bearer && !msk, &s.Mechanism, is+"plain or scram", &s.Username, &s.Password)
	refuse(bearer, &s.Mechanism, is+kafkaauth.OAuthBearer, append(client, &s.Token, &s.Extensions)...)
	refuse(!bearer || !s.Token.IsSet(), &s.Token, "no "+s.Token.Source(), client...)
	refuse(msk, &s.Mechanism, is+kafkaauth.MSKIAM, &s.Region)
	return errors.Join(problems...)
}

// login does not connect.
func (s *kafkaSettings) login() (kafkaauth.Login, error) {
	login := kafkaauth.Login{Mechanism: s.Mechanism.Value}
	var tlsErr, extensionsErr, err error
	login.TLS, tlsErr = s.encryption()
	switch login.Mechanism {
	case kafkaauth.OAuthBearer:
		login.Extensions, extensionsErr = s.extensions()
		if s.Token.IsSet() {
			login.Token, err = s.givenToken()
		} else {
			login.Token, err = s.issuedToken()
		}
	case kafkaauth.MSKIAM:
		login.Token, err = s.signedToken()
	default:
		login.Credentials = credentials(&s.Username, &s.Password)
		_, _, err = login.Credentials()
		if s.Mechanism.IsSet() != s.Username.IsSet() || s.Mechanism.IsSet() != s.Password.IsSet() {
			err = errors.Join(err, fmt.Errorf("%s, %s and %s: expected all three or none", s.Mechanism.Name(), s.Username.Name(), s.Password.Name()))
		}
	}
	return login, errors.Join(tlsErr, extensionsErr, err)
}

func (s *kafkaSettings) encryption() (*tls.Config, error) {
	files, err := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	off, msk := s.TLS.IsSet() && !s.TLS.Value, s.Mechanism.Value == kafkaauth.MSKIAM
	switch {
	case off && files != nil:
		err = errors.Join(err, fmt.Errorf("%s: expected true or unset, since a TLS file is given", s.TLS.Name()))
	case off && msk && slices.ContainsFunc(s.Brokers.Value, isRemote):
		err = fmt.Errorf("%s: expected true or unset, since an AWS token is not sent to another machine without TLS", s.TLS.Name())
	case files == nil && (s.TLS.Value || msk && !off):
		return &tls.Config{MinVersion: tls.VersionTLS12}, nil
	}
	return files, err
}

func isRemote(broker string) bool {
	host := (&url.URL{Host: broker}).Hostname()
	return host != "localhost" && !net.ParseIP(host).IsLoopback()
}

// saslExtension is what Kafka takes. Java's settings put extension_ before the name, and quotes around the value.
var saslExtension = regexp.MustCompile(`^(?:extension_)?([A-Za-z]+) *= *['"]?([ -~]*?[!#-&(-~])['"]?$`)

func (s *kafkaSettings) extensions() (map[string]string, error) {
	all := map[string]string{}
	for i, pair := range s.Extensions.Value {
		match := saslExtension.FindStringSubmatch(pair)
		if match == nil || match[1] == "auth" || all[match[1]] != "" {
			return nil, fmt.Errorf("%s: pair %d is not valid: expected name=value, with a name of letters that is new and is not auth", s.Extensions.Name(), i+1)
		}
		all[match[1]] = match[2]
	}
	return all, nil
}

type tokenSource = func(context.Context) (token string, expires time.Time, err error)

// givenToken has no expiry, so that its file is read for each login.
func (s *kafkaSettings) givenToken() (tokenSource, error) {
	_, err := s.Token.Token()
	return func(context.Context) (string, time.Time, error) {
		token, err := s.Token.Token()
		return token, time.Time{}, remedy.With(err, "Restore that file.")
	}, err
}

func (s *kafkaSettings) issuedToken() (tokenSource, error) {
	if !s.TokenURL.IsSet() || !s.ClientID.IsSet() || !s.ClientSecret.IsSet() {
		return nil, fmt.Errorf("%s is %s: expected either %s_FILE, or all of %s, %s and %s",
			s.Mechanism.Name(), s.Mechanism.Value, s.Token.Name(), s.TokenURL.Name(), s.ClientID.Name(), s.ClientSecret.Name())
	}
	client := oauth.Client{Credentials: s.clientCredentials, Scopes: s.Scope.Value, Audience: s.Audience.Value}
	_, _, secretErr := client.Credentials()
	var urlErr, caErr error
	if client.URL, urlErr = url.Parse(s.TokenURL.Value); urlErr != nil || !isPlainWebURL(client.URL) {
		urlErr = fmt.Errorf("%s: expected an https:// or http:// URL with no login in it", s.TokenURL.Name())
	}
	if s.IssuerCAFile.IsSet() {
		client.Authorities, caErr = config.Authorities(&s.IssuerCAFile)
	}
	return client.Token, errors.Join(secretErr, urlErr, caErr)
}

func (s *kafkaSettings) clientCredentials() (id, secret string, err error) {
	id, idErr := s.ClientID.Line()
	secret, err = s.ClientSecret.Line()
	return id, secret, errors.Join(idErr, err)
}

func isPlainWebURL(u *url.URL) bool {
	return u.Host != "" && u.User == nil && (u.Scheme == "https" || u.Scheme == "http")
}

var awsRegion = regexp.MustCompile(`^([a-z]+(-[a-z]+)+-\d+)?$`)

// signedToken has no expiry, so that each login gets a new one.
func (s *kafkaSettings) signedToken() (tokenSource, error) {
	region := strings.ToLower(s.Region.Value)
	if !awsRegion.MatchString(region) {
		return nil, fmt.Errorf("%s: expected a region such as eu-west-1", s.Region.Name())
	}
	for _, broker := range s.Brokers.Value {
		region = cmp.Or(region, awslogin.RegionOf(broker))
	}
	var account awslogin.Account
	return func(ctx context.Context) (string, time.Time, error) {
		token, err := account.MSKToken(ctx, region)
		return token, time.Time{}, err
	}, nil
}
