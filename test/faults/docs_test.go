package faults

import (
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryTestThatTheDocsNameExists(t *testing.T) {
	root := os.DirFS("../..")
	read := func(path string) string {
		text, err := fs.ReadFile(root, path)
		require.NoError(t, err)
		return string(text)
	}
	const name = `((?:Test|Fuzz|Benchmark)[A-Z]\w*)`
	declaration, mention := regexp.MustCompile(`(?m)^func `+name+`\(`), regexp.MustCompile("(`?)\\b"+name+"(`†)?")

	declared, slow := map[string]bool{}, map[string]bool{}
	// A walk would also meet the libraries that the other languages install.
	files, err := exec.CommandContext(t.Context(), "git", "-C", "../..", "ls-files", "--cached", "--others", "--exclude-standard", "*_test.go").Output()
	require.NoError(t, err)
	for _, path := range strings.Fields(string(files)) {
		source := read(path)
		for _, match := range declaration.FindAllStringSubmatch(source, -1) {
			declared[match[1]], slow[match[1]] = true, strings.HasPrefix(source, "//go:build faults")
		}
	}

	pages, err := fs.Glob(root, "docs/*.md")
	require.NoError(t, err)
	mentions := 0
	for _, page := range append(pages, "README.md", "test/README.md") {
		for _, match := range mention.FindAllStringSubmatch(read(page), -1) {
			// TestSomething is the name in examples.
			assert.True(t, declared[match[2]] || match[2] == "TestSomething", "%s names %s, which does not exist", page, match[2])
			if page == "test/README.md" && match[1] != "" {
				assert.Equal(t, slow[match[2]], match[3] != "", "whether %s has a dagger in %s", match[2], page)
			}
			mentions++
		}
	}
	assert.Positive(t, mentions)
}
