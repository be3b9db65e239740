//! What an objective reports beside its loss.

use std::collections::BTreeMap;

use candle_core::Result;
use candle_zero::Group;

/// Named means, each kept as a sum and a count, so that those of micro-batches and of ranks add up.
#[derive(Clone, Debug, Default)]
pub struct Measures(BTreeMap<String, [f64; 2]>);

impl Measures {
    /// Counts `values` in the mean called `name`. Every rank must give the same names, if with no value.
    pub fn add(&mut self, name: &str, values: impl IntoIterator<Item = f64>) {
        let [sum, count] = self.0.entry(name.to_owned()).or_default();
        values.into_iter().for_each(|value| (*sum, *count) = (*sum + value, *count + 1.0));
    }

    /// Takes in the `other`s, or just their names unless they count.
    pub fn join(&mut self, other: Self, counts: bool) {
        for (name, [sum, count]) in other.0 {
            let own = self.0.entry(name).or_default();
            if counts {
                *own = [own[0] + sum, own[1] + count];
            }
        }
    }

    /// Over all ranks, but for those that have no value. Every rank must call it.
    pub fn means(self, group: &Group) -> Result<BTreeMap<String, f64>> {
        let totals = group.sum(&Vec::from_iter(self.0.values().flatten().copied()))?;
        let named = self.0.into_keys().zip(totals.chunks(2)).filter(|(_, total)| total[1] > 0.0);
        Ok(named.map(|(name, total)| (name, total[0] / total[1])).collect())
    }
}
