package pasted

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const id, other = "0195d2f4-6c1e-7b3a-9f10-3c5a8e21d7b4", "0195d2f4-6c1e-7b3a-9f10-000000000002"

var wrappings = []string{
	"%s", " %s\r\n", `"%s"`, "'%s',", "“%s”", "‘%s’.", "„%s“", "« %s »", "「%s」。", "`%s`", "```%s```", "**%s**", `\"%s\"`,
	"\u00a0%s\u00a0", "\u200b%s\u200b", "\ufeff%s", "\u202a%s\u202c", "%s\u2060.", "{ %s }", "{%s}", "[%s]", "(%s).", "<%s>", `["%s"]`,
	"%s.", "%s?!", "%s;", "%s…", `"%s`, "%s)", "id=%s", "ID: %s", `"key": "%s",`, `{"message_id":"%s"}`,
}

func TestAnIDIsReadAsPasted(t *testing.T) {
	for _, spelling := range []string{
		id, strings.ToUpper(id), strings.ReplaceAll(id, "-", ""), strings.ReplaceAll(id, "-", "–"), strings.ReplaceAll(id, "-", "\u2011"),
		strings.ReplaceAll(id, "-", "-\u200b"), strings.Replace(id, "d2", "d\u00ad2", 1), strings.Replace(id, "0195", "０１９５", 1), "URN:UUID:" + id,
	} {
		for _, wrapping := range wrappings {
			text := fmt.Sprintf(wrapping, spelling)
			got, _ := ID(text)
			assert.Equal(t, id, got, text)
			assert.Equal(t, []string{id}, IDs([]string{text}), text)
		}
	}
	for _, line := range []string{
		`time=2026-03-01T09:30:00Z level=WARN msg="it is dead" key=` + other + ` id=` + id + ` attempts=3`,
		`{"level":"WARN","order_id":"` + other + `","id":"` + id + `"}`,
		"https://relay.example.com/message?id=" + id,
		strings.Replace(id, "-", "-\n", 1),
	} {
		assert.Equal(t, []string{id}, IDs([]string{line}), line)
	}
	for _, text := range []string{"", id[:35], id + "0", "order-" + id, id + " " + other, "id=" + id + " id=" + other, "order_id=" + id} {
		_, ok := ID(text)
		assert.False(t, ok, text)
	}
}

func TestAListLosesNoWord(t *testing.T) {
	assert.Equal(t, []string{id, other}, IDs([]string{"{", id, "}", "id:", other + "."}))
	assert.Equal(t, []string{id, other}, IDs([]string{`["` + id + `", "` + other + `"]`}))
	assert.Equal(t, []string{id, other}, IDs([]string{"id=" + id + "\nid=" + other}))
	assert.Equal(t, []string{id, other}, IDs([]string{"id=" + id + "," + other}))
	assert.Equal(t, []string{id, "0195d2f4"}, IDs([]string{id + ", 0195d2f4"}))
}

func TestAKeyIsTriedAsGivenAndThenEverBarer(t *testing.T) {
	for _, key := range []string{"order-1", "Acme Inc.", "{tenant}:7", "f(x)", "it's", "id:7", "a\u00a0b"} {
		for _, wrapping := range wrappings {
			text := fmt.Sprintf(wrapping, key)
			if forms := Keys(text); key == "order-1" || !slices.Contains([]string{`"%s`, "%s)"}, wrapping) {
				assert.Equal(t, text, forms[0])
				assert.Contains(t, forms, key, text)
			}
		}
	}
	assert.Equal(t, []string{"order-1"}, Keys("order-1"))
	assert.Equal(t, []string{`"a."`, "a.", "a"}, Keys(`"a."`))
	assert.Contains(t, Keys("“it’s\u00a0order–1”"), "it's order-1")
	assert.Contains(t, Keys(`level=WARN key="order 1" attempts=3`), "order 1")
	assert.Equal(t, []string{"Zoe\u0308", "Zo\u00eb"}, Keys("Zoe\u0308"))
	assert.Contains(t, Keys(strings.ToUpper(id)), id)
}

func TestPartsOfAnID(t *testing.T) {
	for text, want := range map[string]string{"0195D2F4…": "0195d2f4", "“0195d2f4-6c”": "0195d2f46c", "0195d2f4-": "0195d2f4", "0195d2f46c1": "0195d2f46c1"} {
		got, ok := IDStart(text)
		assert.True(t, ok, text)
		assert.Equal(t, want, got)
	}
	for _, text := range []string{"019", "2026-03-01", "order", id} {
		_, ok := IDStart(text)
		assert.False(t, ok, text)
	}
	end, _ := IDEnd(" …3C5A8E21D7B4.")
	assert.Equal(t, id[24:], end)
}

func FuzzAnyTextHasFewForms(f *testing.F) {
	for _, seed := range []string{"", `"`, `\"`, "\xff", strings.Repeat("(", 99), "id=" + id} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		assert.Equal(t, text, Keys(text)[0])
		assert.LessOrEqual(t, len(Keys(text)), mostForms+7)
		IDs([]string{text})
		IDStart(text)
	})
}
