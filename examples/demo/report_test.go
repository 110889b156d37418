package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheDemoPassesOnlyWhenEachPaymentWasMadeOnce(t *testing.T) {
	a, b := payment{1, 500}, payment{2, 700}
	due := []payment{a, b}
	exact := reconcile(due, due)
	good := report{
		messages: tally{committed: 2, arrived: 2, duplicated: 1},
		naive:    bill{due: 2, kills: 1, charges: reconcile(due, []payment{a, a, b})},
		inbox:    bill{due: 2, kills: 1, charges: exact, rows: exact},
	}
	assert.NoError(t, good.failure())

	for want, made := range map[difference][]payment{
		{made: 3, double: 1}:            {a, b, a},
		{made: 2, double: 1, missed: 1}: {a, a},
		{made: 2, missed: 1, undue: 1}:  {a, {2, 701}},
	} {
		assert.Equal(t, want, reconcile(due, made))
		badCharges, badRows := good, good
		badCharges.inbox.charges, badRows.inbox.rows = want, want
		assert.ErrorContains(t, badCharges.failure(), "paid orders")
		assert.ErrorContains(t, badRows.failure(), "paid orders")
	}

	lossy, harmless := good, good
	lossy.messages.lost, harmless.naive.charges = 1, exact
	assert.ErrorContains(t, lossy.failure(), "what was committed")
	assert.ErrorContains(t, harmless.failure(), "no harm")
}
