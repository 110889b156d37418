package cloudevents

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"mime"
	"slices"
	"strings"
	"unicode/utf8"
)

const envelopeType = "application/cloudevents+json"

func mediaType(contentType string) string {
	name, _, _ := mime.ParseMediaType(contentType)
	return name
}

// envelope is the event in the JSON format.
func envelope(members map[string]string, contentType string, body []byte) []byte {
	if contentType != "" {
		members["datacontenttype"] = contentType
	}
	media, isText := mediaType(contentType), utf8.Valid(body)
	declaresJSON := contentType == "" || strings.HasSuffix(media, "/json") || strings.HasSuffix(media, "+json")
	switch {
	case declaresJSON && isText && json.Valid(body) && len(bytes.TrimSpace(body)) == len(body):
		// Spliced in, since the encoder would rewrite the writer's bytes.
		head, _ := json.Marshal(members)
		return slices.Concat(head[:len(head)-1], []byte(`,"data":`), body, []byte(`}`))
	case !declaresJSON && isText && strings.HasPrefix(media, "text/"):
		members["data"] = string(body)
	default:
		members["data_base64"] = base64.StdEncoding.EncodeToString(body)
	}
	encoded, _ := json.Marshal(members) // a map of strings cannot fail
	return encoded
}
