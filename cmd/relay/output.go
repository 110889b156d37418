package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Exit statuses, as in docs/commands.md. Go itself uses 2, for a crash.
const (
	exitFailed    = 1 // the command could not do its work
	exitAttention = 3 // it did, and found something wrong
	exitNotFound  = 4 // a message that was named does not exist, or cannot be changed
	exitNeedsYes  = 5 // it only showed what --yes would do
)

// exitError ends a command with a status. With a nil err, nothing more is printed.
type exitError struct {
	status int
	err    error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }
func (e exitError) Unwrap() error { return e.err }

// attentionIf is the end of a command that has printed what is wrong, if anything is.
func attentionIf(wrong bool) error {
	if wrong {
		return exitError{exitAttention, nil}
	}
	return nil
}

// explain prints a command's error, and returns its exit status.
func explain(stderr io.Writer, err error) int {
	status := exitFailed
	if exit, ok := errors.AsType[exitError](err); ok {
		if status = exit.status; exit.err == nil {
			return status
		}
	}
	_, _ = fmt.Fprintln(stderr, "relay:", term.Block(err.Error()))
	return status
}

func addJSONFlag(cmd *cobra.Command) { cmd.Flags().Bool("json", false, "print JSON") }

func wantsJSON(cmd *cobra.Command) bool {
	asJSON, _ := cmd.Flags().GetBool("json")
	return asJSON
}

// report prints a value as JSON if the command was given --json, and as text if not.
func report[T any](cmd *cobra.Command, value T, text func(io.Writer, T)) error {
	if wantsJSON(cmd) {
		return term.JSON(cmd.OutOrStdout(), value)
	}
	var out bytes.Buffer // so that text need not check each write
	text(&out, value)
	_, err := out.WriteTo(cmd.OutOrStdout())
	return err
}
