package mqtt

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/eclipse/paho.golang/paho"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const propertyType = "type"

// packetOf sends each name once. CloudEvents' binding has the names id and type
// too, so they may come among the headers.
func packetOf(m *sinks.Message, qos byte) *paho.Publish {
	user := make(paho.UserProperties, 0, len(m.Headers)+3)
	user.Add(sinks.HeaderID, m.ID)
	if m.HasKey {
		user.Add(sinks.HeaderKey, m.Key)
	}
	if m.Type != "" {
		user.Add(propertyType, m.Type)
	}
	for _, h := range m.Headers {
		if h.Name != sinks.HeaderID && (h.Name != propertyType || m.Type == "") {
			user.Add(h.Name, h.Value)
		}
	}
	return &paho.Publish{
		Topic: m.Topic, QoS: qos, Payload: m.Body,
		Properties: &paho.PublishProperties{ContentType: m.ContentType, User: user},
	}
}

// check finds what the broker would close the connection over. The client
// checks none of it, and cuts long strings short.
func check(p *paho.Publish, maxPacket int) error {
	if err := cmp.Or(checkTopic(p.Topic), checkString("the content type", p.Properties.ContentType)); err != nil {
		return err
	}
	for _, property := range p.Properties.User {
		if err := cmp.Or(checkString("its name", property.Key), checkString("its value", property.Value)); err != nil {
			return fmt.Errorf("header %.40q: %w", property.Key, err)
		}
	}
	if size := packetSize(p); size > maxPacket {
		return fmt.Errorf("the packet has %d bytes, and the MQTT broker's maximum is %d", size, maxPacket)
	}
	return nil
}

func packetSize(p *paho.Publish) int {
	const tag, length, packetID = 1, 2, 2
	withLength := func(n int) int { return len(binary.AppendUvarint(nil, uint64(n))) + n }
	properties := 0
	if p.Properties.ContentType != "" {
		properties += tag + length + len(p.Properties.ContentType)
	}
	for _, property := range p.Properties.User {
		properties += tag + length + len(property.Key) + length + len(property.Value)
	}
	return tag + withLength(length+len(p.Topic)+packetID+withLength(properties)+len(p.Payload))
}

func checkString(what, text string) error {
	forbidden := func(r rune) bool { return unicode.IsControl(r) || unicode.Is(unicode.Noncharacter_Code_Point, r) }
	if len(text) > math.MaxUint16 {
		return fmt.Errorf("%s has %d bytes, and MQTT allows %d", what, len(text), math.MaxUint16)
	}
	if !utf8.ValidString(text) || strings.ContainsFunc(text, forbidden) {
		return fmt.Errorf("%s has a line break, a tab or another character that MQTT strings exclude", what)
	}
	return nil
}

func checkTopic(topic string) error {
	if topic == "" || strings.ContainsAny(topic, "+#") {
		return errors.New("an MQTT topic cannot be empty, or have the wildcards + and # in it")
	}
	return checkString("the topic", topic)
}

func checkFilter(filter string) error {
	levels := strings.Split(filter, "/")
	for i, level := range levels {
		if strings.ContainsAny(level, "+#") && level != "+" && (level != "#" || i < len(levels)-1) {
			return fmt.Errorf("topic filter %q: + and # must be whole levels, and # the last, as in orders/+/paid or audit/#", filter)
		}
	}
	return nil
}

func matchesAny(filters []string, topic string) bool {
	levels := strings.Split(topic, "/")
	return slices.ContainsFunc(filters, func(filter string) bool {
		wanted, got := strings.Split(filter, "/"), levels
		if last := len(wanted) - 1; wanted[last] == "#" {
			wanted, got = wanted[:last], got[:min(last, len(got))]
		}
		return slices.EqualFunc(wanted, got, func(w, g string) bool { return w == "+" || w == g })
	})
}
