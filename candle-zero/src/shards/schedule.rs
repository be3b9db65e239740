//! Which units to hold while one runs. It decides; the runtime gathers and releases.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    Backward,
}

/// The order of the units, first guessed from the order of loading and then learnt from the order of use.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    order: Vec<usize>,
    /// `order[..seen]` is the order of first use; the rest has not run yet.
    seen: usize,
    /// After a backward, a unit that has not run is not expected to.
    settled: bool,
    prefetch: usize,
}

impl Schedule {
    pub fn new(order: Vec<usize>, prefetch: usize) -> Self {
        Self { order, seen: 0, settled: false, prefetch }
    }

    /// Notes that `unit` runs now, and returns it with the units that are expected next, nearest first.
    pub fn window(&mut self, unit: usize, direction: Direction) -> Vec<usize> {
        let Some(mut at) = self.order.iter().position(|&other| other == unit) else { return vec![unit] };
        if at >= self.seen {
            self.order[self.seen..=at].rotate_right(1);
            at = self.seen;
            self.seen += 1;
        }
        self.settled |= direction == Direction::Backward;
        let expected = if self.settled { &self.order[..self.seen] } else { &self.order[..] };
        let count = self.prefetch.saturating_add(1);
        match direction {
            // Near the end, the units that have just run are those that the backward wants first.
            Direction::Forward => {
                expected[at..].iter().chain(expected[..at].iter().rev()).take(count).copied().collect()
            }
            Direction::Backward => expected[..=at].iter().rev().take(count).copied().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Direction::{Backward, Forward};
    use super::*;

    #[test]
    fn the_window_looks_ahead_in_the_direction_of_travel() {
        let mut schedule = Schedule::new(vec![1, 2, 3, 4], 2);
        let forward = [1, 2, 3, 4].map(|unit| schedule.window(unit, Forward));
        assert_eq!(forward, [vec![1, 2, 3], vec![2, 3, 4], vec![3, 4, 2], vec![4, 3, 2]]);
        let backward = [4, 3, 2, 1].map(|unit| schedule.window(unit, Backward));
        assert_eq!(backward, [vec![4, 3, 2], vec![3, 2, 1], vec![2, 1], vec![1]]);
    }

    #[test]
    fn the_order_of_use_replaces_the_order_of_loading() {
        let (head, never_used) = (1, 2);
        let mut schedule = Schedule::new(vec![head, never_used, 3, 4], 1);
        for unit in [3, 4, head] {
            schedule.window(unit, Forward);
        }
        assert_eq!(schedule.window(head, Backward), [head, 4]);
        assert_eq!([3, 4, head].map(|unit| schedule.window(unit, Forward)), [vec![3, 4], vec![4, head], vec![head, 4]]);
    }

    #[test]
    fn no_prefetch_holds_one_unit() {
        assert_eq!(Schedule::new(vec![1, 2], 0).window(1, Forward), [1]);
    }
}
