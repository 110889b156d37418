package main

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAProbeSpellsOutEscapeCodes(t *testing.T) {
	answer := httptest.NewRecorder()
	probe(func() error { return errors.New("topic '\x1b[2J' refused") })(answer, nil)
	assert.Equal(t, http.StatusServiceUnavailable, answer.Code)
	assert.Equal(t, `topic '\x1b[2J' refused`+"\n", answer.Body.String())
}
