package sqs

import (
	"context"
	"regexp"

	"github.com/aws/smithy-go/middleware"
)

// AWS quotes a request with a bad signature, session token and all. The SDK
// quotes the output of a credential process that it cannot parse.
var quotation = regexp.MustCompile(`(?s)(The Canonical String|parse failed of process output).*`)

type discreetError struct{ error }

func (e discreetError) Error() string {
	return quotation.ReplaceAllString(e.error.Error(), "$1 (hidden)")
}
func (e discreetError) Unwrap() error { return e.error }

func hideSecrets(stack *middleware.Stack) error {
	hide := func(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (middleware.InitializeOutput, middleware.Metadata, error) {
		out, metadata, err := next.HandleInitialize(ctx, in)
		if err != nil {
			err = discreetError{err}
		}
		return out, metadata, err
	}
	return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("hideSecrets", hide), middleware.Before)
}
