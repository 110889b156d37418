package main

import (
	"cmp"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version replaces the one that Go records, for builds outside a Git clone:
// go build -ldflags "-X main.version=v1.2.3".
var version string

type build struct {
	Version   string `json:"version"`
	Revision  string `json:"revision"`
	GoVersion string `json:"go_version"`
}

func readBuild() build {
	b := build{Version: version, Revision: "unknown", GoVersion: runtime.Version()}
	if info, ok := debug.ReadBuildInfo(); ok {
		b.Version = cmp.Or(b.Version, info.Main.Version)
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				b.Revision = setting.Value
			}
		}
	}
	b.Version = cmp.Or(b.Version, "(devel)")
	return b
}

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return report(cmd, readBuild(), func(w io.Writer, b build) {
				fmt.Fprintf(w, "relay %s (revision %s, %s)\n", b.Version, b.Revision, b.GoVersion)
			})
		},
	}
	cmd.Flags().Bool("json", false, "print one JSON object")
	return cmd
}
