// Package docs checks that the links in and into the manual resolve.
package docs

import (
	"bytes"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Released binaries, migrations, units and alert rules send people to these, and cannot be changed.
var released = []string{
	"docs/debezium.md", "docs/deploy.md", "docs/inbox.md", "docs/schema.md",
	"docs/runbook.md#outboxstalled", "docs/runbook.md#outboxbackloggrowing",
	"docs/runbook.md#outboxdeadletters", "docs/runbook.md#outboxduplicaterate",
}

// Folders that tools fill.
var generated = []string{".git", ".m2", ".mypy_cache", ".released", ".venv", "bin", "dist", "generated", "node_modules", "target"}

var (
	codeBlock    = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	heading      = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation  = regexp.MustCompile(`[^\pL\pN _-]`)
	markdownLink = regexp.MustCompile(`\]\(([^):]+)\)`) // without a colon, so not a URL
	pageName     = regexp.MustCompile(`\b(?:docs/[\w/-]+|(?:bench|examples|test)/[\w/-]*README)\.md(?:#[\w-]+)?`)
	alertName    = regexp.MustCompile(`(?m)^ *- alert: (\w+)`)
)

func TestEveryLinkResolves(t *testing.T) {
	root := os.DirFS("../..")
	for _, target := range released {
		assert.True(t, resolves(root, target), "a release names %s", target)
	}
	assert.Empty(t, brokenLinks(t, root))
}

func TestBrokenLinksAreFound(t *testing.T) {
	const folder = "docs/" // apart, or the test above would follow these names
	files := fstest.MapFS{}
	for name, text := range map[string]string{
		folder + "runbook.md": "# It's `Here`\n[a](#its-here) [b](#code) [c](../a.go) [d](gone.png) [e](https://example.com)\n```\n# code\n```\n",
		"a.go":                folder + "runbook.md#its-here, " + folder + "runbook.md#gone, " + folder + "gone.md.",
		"a.service":           "Documentation=file:/usr/share/doc/outbox-relay/" + "gone.md",
		"alerts.yml":          "  - alert: Gone",
	} {
		files[name] = &fstest.MapFile{Data: []byte(text)}
	}
	assert.ElementsMatch(t, []string{
		folder + "runbook.md: " + folder + "runbook.md#code",
		folder + "runbook.md: " + folder + "gone.png",
		"a.go: " + folder + "runbook.md#gone",
		"a.go: " + folder + "gone.md",
		"a.service: " + folder + "gone.md",
		"alerts.yml: " + folder + "runbook.md#gone",
	}, brokenLinks(t, files))
}

// brokenLinks reads every text file, and returns "file: target" for each link that leads nowhere.
func brokenLinks(t *testing.T, root fs.FS) (broken []string) {
	require.NoError(t, fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains(generated, entry.Name()):
			return fs.SkipDir
		case !entry.Type().IsRegular():
			return nil
		}
		text, err := fs.ReadFile(root, name)
		if err != nil || bytes.IndexByte(text, 0) >= 0 {
			return err
		}
		for _, target := range links(name, string(text)) {
			if !resolves(root, target) {
				broken = append(broken, name+": "+target)
			}
		}
		return nil
	}))
	return broken
}

// links returns what a file points to, as paths from the repository's root.
func links(name, text string) []string {
	text = strings.ReplaceAll(text, `release.read(t, "docs/`, "") // a page of the last release, read from git
	// The package installs the manual in this folder.
	targets := pageName.FindAllString(strings.ReplaceAll(text, "/usr/share/doc/outbox-relay/", "docs/"), -1)
	for _, alert := range alertName.FindAllStringSubmatch(text, -1) {
		targets = append(targets, "docs/runbook.md#"+anchorOf(alert[1]))
	}
	if path.Ext(name) != ".md" {
		return targets
	}
	for _, link := range markdownLink.FindAllStringSubmatch(codeBlock.ReplaceAllString(text, ""), -1) {
		if strings.HasPrefix(link[1], "#") {
			targets = append(targets, name+link[1])
		} else {
			targets = append(targets, path.Join(path.Dir(name), link[1]))
		}
	}
	return targets
}

func resolves(root fs.FS, target string) bool {
	name, anchor, hasAnchor := strings.Cut(target, "#")
	if !hasAnchor {
		_, err := fs.Stat(root, name)
		return err == nil
	}
	page, err := fs.ReadFile(root, name)
	headings := heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(string(page), ""), -1)
	return err == nil && slices.ContainsFunc(headings, func(match []string) bool { return anchorOf(match[1]) == anchor })
}

// anchorOf names a heading as GitHub does.
func anchorOf(title string) string {
	return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title), ""), " ", "-")
}
