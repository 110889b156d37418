package testenv

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

// ClientName is the common name in the client certificate of NewCerts.
const ClientName = "relay-client"

// Certs is a throwaway certificate authority with a server certificate for
// localhost and 127.0.0.1, and a client certificate. The files are PEM, with
// the keys in PKCS #8.
type Certs struct {
	CAFile                        string
	ServerCertFile, ServerKeyFile string
	ClientCertFile, ClientKeyFile string

	ca, server, client tls.Certificate
}

// NewCerts writes new certificates into dir.
func NewCerts(dir string) (*Certs, error) {
	path := func(name string) string { return filepath.Join(dir, name+".pem") }
	c := &Certs{
		CAFile:         path("ca"),
		ServerCertFile: path("server"), ServerKeyFile: path("server-key"),
		ClientCertFile: path("client"), ClientKeyFile: path("client-key"),
	}
	var err, serverErr, clientErr error
	c.ca, err = c.issue(c.CAFile, path("ca-key"), &x509.Certificate{
		Subject: pkix.Name{CommonName: "test authority"},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	if err != nil {
		return nil, err
	}
	c.server, serverErr = c.issue(c.ServerCertFile, c.ServerKeyFile, &x509.Certificate{
		Subject:  pkix.Name{CommonName: "localhost"},
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
	c.client, clientErr = c.issue(c.ClientCertFile, c.ClientKeyFile, &x509.Certificate{
		Subject:  pkix.Name{CommonName: ClientName},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	return c, errors.Join(serverErr, clientErr)
}

// ClientTLS trusts the authority and presents the client certificate.
func (c *Certs) ClientTLS() *tls.Config {
	return &tls.Config{RootCAs: c.pool(), Certificates: []tls.Certificate{c.client}}
}

// ServerTLS presents the server certificate and demands a client's.
func (c *Certs) ServerTLS() *tls.Config {
	return &tls.Config{
		ClientCAs: c.pool(), ClientAuth: tls.RequireAndVerifyClientCert,
		Certificates: []tls.Certificate{c.server},
	}
}

func (c *Certs) pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(c.ca.Leaf)
	return pool
}

func (c *Certs) issue(certFile, keyFile string, template *x509.Certificate) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	parent, signer := c.ca.Leaf, c.ca.PrivateKey
	if template.IsCA {
		parent, signer = template, key
	}
	certDER, certErr := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(certErr, keyErr,
		os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600),
		os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600),
	); err != nil {
		return tls.Certificate{}, err
	}
	return tls.LoadX509KeyPair(certFile, keyFile)
}
