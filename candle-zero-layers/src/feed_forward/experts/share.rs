//! Which ranks have which experts, and how rows reach them.
//!
//! ```text
//! tokens --spread--> by expert --all-to-all--> by rank, then expert --spread--> by expert: the products
//! ```
//!
//! A rank that has all experts stops after the first step. The others wait for the host, which must size the all-to-all.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_zero::{Group, Param};
use candle_zero_kernels::{Dispatch, Routes};

/// A layer's experts, of which each rank of a group keeps a run.
#[derive(Clone)]
pub struct ExpertShare {
    group: Group,
    /// The group's size in a run. A model that is only planned has a group of one.
    ranks: usize,
    experts: usize,
}

impl ExpertShare {
    /// What the loading engine's settings ask for, of so many `experts`.
    pub fn of_engine(experts: usize) -> Result<Self> {
        candle_zero::expert_group().map(|(group, ranks)| Self { group, ranks, experts })
    }

    /// Of all ranks together.
    pub fn experts(&self) -> usize {
        self.experts
    }

    pub(super) fn is_shared_out(&self) -> bool {
        self.ranks > 1
    }

    pub(super) fn own(&self) -> Range<usize> {
        self.of_rank(self.group.rank())
    }

    fn of_rank(&self, rank: usize) -> Range<usize> {
        self.experts * rank / self.group.size()..self.experts * (rank + 1) / self.group.size()
    }

    /// Declares that a tensor has the experts `held`.
    pub(super) fn place(&self, param: Param, held: Range<usize>) -> Result<Param> {
        param.of_experts(held, self.experts)
    }

    pub(super) fn way(&self, routes: &Routes) -> Result<Way> {
        let (group, ranks, own) = (&self.group, self.group.size(), self.own());
        if ranks == 1 {
            return Ok(Way { order: routes.dispatch()?, journey: None });
        }
        let (order, mut counts) = (routes.packed_dispatch()?, vec![0.0; ranks * self.experts]);
        let place = counts[group.rank() * self.experts..].iter_mut();
        place.zip(order.counts().to_vec1::<u32>()?).for_each(|(place, count)| *place = count.into());
        let counts: Vec<usize> = group.sum(&counts)?.into_iter().map(|count| count as usize).collect();
        let between = |from: usize, to: usize| &counts[from * self.experts..][self.of_rank(to)];
        let sent = (0..ranks).map(|to| between(group.rank(), to).iter().sum()).collect();
        let received = (0..ranks).map(|from| between(from, group.rank()).iter().sum()).collect();
        let runs = (0..ranks).flat_map(|from| (0..).zip(between(from, group.rank())));
        let experts: Vec<u32> = runs.flat_map(|(expert, &count)| std::iter::repeat_n(expert, count)).collect();
        let arrived = Dispatch::of_experts(&experts, own.len(), group.device())?;
        Ok(Way { order, journey: Some(Journey { group: group.clone(), sent, received, arrived }) })
    }
}

/// How one pass's rows reach their experts, and come back.
pub(super) struct Way {
    /// Of this rank's tokens.
    pub order: Dispatch,
    journey: Option<Journey>,
}

struct Journey {
    group: Group,
    /// The rows that go to each rank, and that come from each.
    sent: Vec<usize>,
    received: Vec<usize>,
    /// Of the latter.
    arrived: Dispatch,
}

impl Way {
    pub fn has_travelled(&self) -> bool {
        self.journey.is_some()
    }

    pub fn of_products(&self) -> &Dispatch {
        self.journey.as_ref().map_or(&self.order, |journey| &journey.arrived)
    }

    /// From rows in [`order`](Self::order) to rows in [that of the products](Self::of_products).
    pub fn to_experts(&self, rows: Tensor) -> Result<Tensor> {
        let Some(Journey { group, sent, received, arrived }) = &self.journey else { return Ok(rows) };
        arrived.spread(&exchange(group, "rows for the experts", rows, sent, received)?)
    }

    pub fn back(&self, rows: Tensor) -> Result<Tensor> {
        let Some(Journey { group, sent, received, arrived }) = &self.journey else { return Ok(rows) };
        exchange(group, "rows from the experts", arrived.combine(&rows, None, None)?, received, sent)
    }
}

fn exchange(group: &Group, subject: &str, rows: Tensor, sent: &[usize], received: &[usize]) -> Result<Tensor> {
    let width = rows.dim(1)?;
    let [to, from] = [sent, received].map(|rows| Vec::from_iter(rows.iter().map(|rows| rows * width)));
    group.all_to_all(subject, &rows.flatten_all()?, &to, &from)?.reshape((received.iter().sum::<usize>(), width))
}
