package wire

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// CountItems counts the nested messages, map entries and list elements in the
// encoded message b, and stops once there are more than limit. Two bytes can
// decode into a struct of a hundred, so a limit on bytes alone does not bound
// memory. It allocates nothing, and leaves malformed input to the decoder.
func CountItems(b []byte, message protoreflect.MessageDescriptor, limit int) int {
	fields, count := message.Fields(), 0
	for len(b) > 0 && count <= limit {
		number, kind, n := protowire.ConsumeTag(b)
		if n < 0 {
			break
		}
		size := protowire.ConsumeFieldValue(number, kind, b[n:])
		if size < 0 {
			break
		}
		value := b[n : n+size]
		b = b[n+size:]

		field := fields.ByNumber(number)
		if field == nil || (field.Message() == nil && !field.IsList()) {
			continue
		}
		count++
		if kind != protowire.BytesType {
			continue
		}
		value, _ = protowire.ConsumeBytes(value)
		if field.Message() != nil {
			count += CountItems(value, field.Message(), limit-count)
		} else if field.IsPacked() {
			count += countPacked(value, field.Kind()) - 1
		}
	}
	return count
}

func countPacked(b []byte, kind protoreflect.Kind) int {
	switch kind {
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		return max(1, len(b)/8)
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		return max(1, len(b)/4)
	default:
		varints := 0
		for _, c := range b {
			if c < 0x80 {
				varints++
			}
		}
		return max(1, varints)
	}
}
