//go:build compat

package compat

import (
	"go/types"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// publicAPI loads the packages that another module can import, apart from the examples.
func publicAPI(t *testing.T, v version, pattern string) *apidiff.Module {
	load := func(mode packages.LoadMode, patterns ...string) []*packages.Package {
		loaded, err := packages.Load(&packages.Config{Context: t.Context(), Dir: v.source, Mode: mode}, patterns...)
		require.NoError(t, err)
		require.Zero(t, packages.PrintErrors(loaded))
		return loaded
	}
	var public []string
	for _, p := range load(packages.NeedName, pattern) {
		folders := strings.Split(p.PkgPath, "/")
		if p.Name != "main" && !slices.Contains(folders, "internal") && !slices.Contains(folders, "examples") {
			public = append(public, p.PkgPath)
		}
	}
	module := &apidiff.Module{Path: testenv.Module}
	for _, p := range load(packages.NeedName|packages.NeedTypes, public...) {
		// A folder of tests has nothing to import, and may move.
		if slices.ContainsFunc(p.Types.Scope().Names(), func(name string) bool { return p.Types.Scope().Lookup(name).Exported() }) {
			module.Packages = append(module.Packages, p.Types)
		}
	}
	return module
}

func breaks(t *testing.T, released, later *apidiff.Module) string {
	var text strings.Builder
	require.NoError(t, apidiff.ModuleChanges(released, later).TextIncompatible(&text, false))
	return text.String()
}

func TestTheGoAPI(t *testing.T) {
	t.Parallel()
	released, current := publicAPI(t, release, "./..."), publicAPI(t, checkout, "./...")
	// An Inbox holds a lock, so programs keep and compare only pointers to one.
	const harmless = "- ./inbox.Inbox: old is comparable, new is not\n"
	assert.Empty(t, strings.Replace(breaks(t, released, current), harmless, "", 1))
	broken := breaks(t, released, publicAPI(t, damaged, "./sinks/stdout"))
	assert.Contains(t, broken, "./sinks/stdout.New: changed")
	assert.Contains(t, broken, "/relay: removed")

	// An alias of an internal type would compile, and leave its fields out of the package's documentation.
	i := slices.IndexFunc(current.Packages, func(p *types.Package) bool { return p.Path() == testenv.Module+"/relay" })
	assert.IsType(t, &types.Named{}, current.Packages[i].Scope().Lookup("Config").Type(), "relay.Config")
}
