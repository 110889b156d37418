package faults

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryTestThatTheDocsNameExists(t *testing.T) {
	root := os.DirFS("../..")
	find := func(pattern *regexp.Regexp, path string) [][]string {
		text, err := fs.ReadFile(root, path)
		require.NoError(t, err)
		return pattern.FindAllStringSubmatch(string(text), -1)
	}
	const name = `((?:Test|Fuzz|Benchmark)[A-Z]\w*)`
	declaration, mention := regexp.MustCompile(`(?m)^func `+name+`\(`), regexp.MustCompile(`\b`+name)

	declared := map[string]bool{}
	require.NoError(t, fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "node_modules"):
			return fs.SkipDir
		case strings.HasSuffix(path, "_test.go"):
			for _, match := range find(declaration, path) {
				declared[match[1]] = true
			}
		}
		return nil
	}))

	pages, err := fs.Glob(root, "docs/*.md")
	require.NoError(t, err)
	mentions := 0
	for _, page := range append(pages, "README.md") {
		for _, match := range find(mention, page) {
			// TestSomething is the name in examples.
			assert.True(t, declared[match[1]] || match[1] == "TestSomething", "%s names %s, which does not exist", page, match[1])
			mentions++
		}
	}
	assert.Positive(t, mentions)
}
