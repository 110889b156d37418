package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyARepeatedKeySparesTheCard(t *testing.T) {
	processor := newProcessor()
	call := func(method, merchant, key, body string) *httptest.ResponseRecorder {
		request, response := httptest.NewRequest(method, "/"+merchant+"/charges", strings.NewReader(body)), httptest.NewRecorder()
		request.Header.Set("Idempotency-Key", key)
		processor.ServeHTTP(response, request)
		return response
	}
	const order = `{"order": 7, "cents": 1999}`
	for range 2 {
		assert.JSONEq(t, `{"id": 1, "order": 7, "cents": 1999}`, call("POST", "careful", "k", order).Body.String())
	}
	assert.Equal(t, http.StatusUnprocessableEntity, call("POST", "careful", "k", `{"order": 7, "cents": 1}`).Code)
	assert.Equal(t, http.StatusBadRequest, call("POST", "careful", "other", `{"order": 7}`).Code)
	call("POST", "careless", "", order)
	call("POST", "careless", "", order)

	assert.JSONEq(t, `[{"id": 1, "order": 7, "cents": 1999}]`, call("GET", "careful", "", "").Body.String())
	assert.JSONEq(t, `[{"id": 2, "order": 7, "cents": 1999}, {"id": 3, "order": 7, "cents": 1999}]`, call("GET", "careless", "", "").Body.String())
}
