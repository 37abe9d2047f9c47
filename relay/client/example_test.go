package client_test

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// A dialled client repeats a call with the same ids, so an application need not
// notice that its relay restarts.
func ExampleDial() {
	a, _, cleanUp := twoRelays()
	defer cleanUp()

	c, err := client.Dial(a.URL, a.Token, client.WithRetry(5*time.Minute))
	check(err)
	defer c.Close()

	order := &apiv1.SendRequest{
		To: []string{"b.example"}, Mailbox: "orders",
		Messages: []*apiv1.Message{{Id: "order-17", Payload: []byte(`{"item": "tea"}`)}},
	}
	res, err := c.Send(context.Background(), order)
	check(err)
	fmt.Println("accepted:", res.GetAccepted())

	// A refusal that no repeat can cure comes back at once.
	order.To = []string{"stranger.example"}
	_, err = c.Send(context.Background(), order)
	fmt.Println(client.Reason(err))
	// Output:
	// accepted: 1
	// UNKNOWN_PEER
}

func ExampleClient_Consume() {
	a, b, cleanUp := twoRelays()
	defer cleanUp()
	a.send("orders", `not JSON`, `{"item": "tea"}`)

	c, err := client.Dial(b.URL, b.Token)
	check(err)
	defer c.Close()

	ctx, stop := context.WithCancel(context.Background()) // or signal.NotifyContext
	defer stop()
	check(c.Consume(ctx, "orders", func(_ context.Context, d *apiv1.Delivery) error {
		var order struct{ Item string }
		if err := json.Unmarshal(d.GetMessage().GetPayload(), &order); err != nil {
			return fmt.Errorf("%w: %w", client.ErrReject, err) // No second attempt would read it.
		}
		fmt.Println(d.GetFrom(), "orders", order.Item)
		stop()
		return nil
	}))

	status, err := c.Status(context.Background(), &apiv1.StatusRequest{})
	check(err)
	fmt.Println("left:", status.GetPeers()[0].GetInbox(), "dead:", status.GetPeers()[0].GetDeadLetters())
	// Output:
	// a.example orders tea
	// left: 0 dead: 1
}
