//! How many tokens each expert gets in a step, and the loss that evens that out.
//!
//! Of all pairs of a layer and a token, let `f(e)` be the share that chose expert `e`, and `P(e)` the mean of its score.
//! The balancing loss is `experts · Σ f(e) P(e)`, as in transformers. Only `P` has a gradient, and `f` is of the whole
//! step, so every micro-batch of every rank is counted before any backward.

use std::sync::{Arc, OnceLock};

use candle_core::{Device, Result, Tensor};
use candle_zero::Group;
use candle_zero_kernels::{Dispatch, Routes};
use parking_lot::Mutex;

/// Counts the choices of one step's routers. Clones are the same one.
#[derive(Clone, Debug)]
pub struct ExpertLoad(Arc<Counter>);

/// One run's layer, with its counts and its summed scores on the device.
type Counted = (usize, Tensor, Option<Tensor>);

#[derive(Debug)]
struct Counter {
    layers: usize,
    experts: usize,
    sums_scores: bool,
    /// `None` once they have been added up.
    runs: Mutex<Option<Vec<Counted>>>,
    slopes: OnceLock<Tensor>,
}

/// What an [`ExpertLoad`] has counted on all ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct LoadTotals {
    /// For each layer that has experts, the tokens of each.
    pub counts: Vec<Vec<f64>>,
    scores: Vec<f64>,
}

impl ExpertLoad {
    /// For a stack of so many layers, of which some have so many experts. The balancing loss needs `sums_scores`.
    pub fn new(layers: usize, experts: usize, sums_scores: bool) -> Self {
        Self(Arc::new(Counter {
            layers,
            experts,
            sums_scores,
            runs: Mutex::new(Some(Vec::new())),
            slopes: OnceLock::new(),
        }))
    }

    pub(super) fn count(&self, layer: usize, routes: &Routes, order: &Dispatch) -> Result<()> {
        let Some(runs) = &mut *self.0.runs.lock() else { return Ok(()) };
        runs.push((layer, order.counts().clone(), self.0.sums_scores.then(|| routes.score_sums()).transpose()?));
        Ok(())
    }

    /// Ends the counting, and waits for the device. Every rank must call it.
    pub fn add_up(&self, group: &Group) -> Result<LoadTotals> {
        let Counter { layers, experts, runs, .. } = &*self.0;
        let mut sums = vec![0.0; (layers + 1) * experts];
        for (layer, counts, scores) in runs.lock().take().unwrap_or_default() {
            sums[layer * experts..]
                .iter_mut()
                .zip(counts.to_vec1::<u32>()?)
                .for_each(|(sum, own)| *sum += f64::from(own));
            let scores = scores.map_or(Ok(Vec::new()), |scores| scores.to_vec1::<f32>())?;
            sums[layers * experts..].iter_mut().zip(scores).for_each(|(sum, own)| *sum += f64::from(own));
        }
        let mut sums = group.sum(&sums)?;
        let scores = sums.split_off(layers * experts);
        let counted = sums.chunks(*experts).filter(|layer| layer.iter().any(|&count| count > 0.0));
        Ok(LoadTotals { counts: counted.map(<[f64]>::to_vec).collect(), scores })
    }

    /// Has the routers' backwards add the gradient of `weight` times the balancing loss.
    pub fn balance(&self, totals: &LoadTotals, weight: f64, device: &Device) -> Result<()> {
        let slopes = Tensor::from_iter(totals.slopes().map(|slope| (slope * weight) as f32), device)?;
        self.0.slopes.get_or_init(|| slopes);
        Ok(())
    }

    pub(super) fn slopes(&self) -> Option<&Tensor> {
        self.0.slopes.get()
    }
}

impl LoadTotals {
    /// The balancing loss's slope in any one token's score for each expert.
    fn slopes(&self) -> impl Iterator<Item = f64> {
        // A token's scores add up to 1.
        let (pairs, experts) = (self.scores.iter().sum::<f64>().round().max(1.0), self.scores.len());
        (0..experts)
            .map(move |at| experts as f64 * self.counts.iter().map(|layer| layer[at]).sum::<f64>() / (pairs * pairs))
    }

    /// About the number of experts that a token gets, when the load is even.
    pub fn balancing_loss(&self) -> f64 {
        self.slopes().zip(&self.scores).map(|(slope, scores)| slope * scores).sum()
    }

    /// The fewest and the most tokens that any expert of any layer got, over an even share.
    pub fn extremes(&self) -> [f64; 2] {
        let shares = self.counts.iter().flat_map(|layer| {
            let even = layer.iter().sum::<f64>() / layer.len() as f64;
            layer.iter().map(move |count| count / even)
        });
        shares.fold([1.0; 2], |[least, most], share| [least.min(share), most.max(share)])
    }
}
