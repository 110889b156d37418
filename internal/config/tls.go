package config

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
)

// TLS builds a client's settings from the paths of PEM files, or returns nil
// if none is set. The client certificate is read again for each handshake.
func TLS(ca, cert, key *Text) (*tls.Config, error) {
	if !ca.IsSet() && !cert.IsSet() && !key.IsSet() {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	var caErr, pairErr error
	if ca.IsSet() {
		config.RootCAs, caErr = Authorities(ca)
	}
	if cert.IsSet() || key.IsSet() {
		_, pairErr = readKeyPair(cert, key)
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return readKeyPair(cert, key)
		}
	}
	return config, errors.Join(caErr, pairErr)
}

// Authorities reads the PEM file that the variable names.
func Authorities(ca *Text) (*x509.CertPool, error) {
	pem, err := readFile(ca.Name(), ca.Value)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s: expected a file with a PEM certificate in it", ca.Name())
	}
	return pool, nil
}

func readKeyPair(cert, key *Text) (*tls.Certificate, error) {
	if !cert.IsSet() || !key.IsSet() {
		return nil, fmt.Errorf("%s and %s: expected both or neither", cert.Name(), key.Name())
	}
	certPEM, certErr := readFile(cert.Name(), cert.Value)
	keyPEM, keyErr := readFile(key.Name(), key.Value)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("%s and %s: expected a PEM certificate and its unencrypted key: %w", cert.Name(), key.Name(), err)
	}
	return &pair, nil
}
