package engine

import (
	"maps"
	"math"
	"slices"
)

// Spread holds values finely enough to give their quantiles, which a Histogram's
// few buckets cannot. Its bins are a twentieth wide, and exist once they have a value.
type Spread map[int16]bin

type bin struct{ n, sum float64 }

// Observe adds a number of seconds.
func (s Spread) Observe(seconds float64) {
	i := int16(20 * math.Log(max(1, seconds*1e4)))
	b := s[i]
	s[i] = bin{b.n + 1, b.sum + seconds}
}

// Quantile is that of the values added since an earlier copy, as the mean of its bin. It is NaN if there are none.
func (s Spread) Quantile(q float64, earlier Spread) float64 {
	var rank float64
	for i, b := range s {
		rank += b.n - earlier[i].n
	}
	rank *= q
	for _, i := range slices.Sorted(maps.Keys(s)) {
		n := s[i].n - earlier[i].n
		if rank -= n; n > 0 && rank <= 0 {
			return (s[i].sum - earlier[i].sum) / n
		}
	}
	return math.NaN()
}
