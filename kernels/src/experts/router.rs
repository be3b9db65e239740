//! Chooses each token's experts, and their weights.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::Dispatch;
use crate::sum_rows::sum_rows;
use crate::{Target, check, cpu, empty, host};

const OP: &str = "route";

/// From f32 logits `[tokens, experts]` to the `chosen` experts with the highest scores. Of equal ones, the first wins.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// How many experts a token gets.
    pub chosen: usize,
    /// Whether a score is its logit's sigmoid, and not the softmax of all.
    pub is_sigmoid: bool,
    /// The factor of the logits.
    pub logit_scale: f32,
    /// The experts form so many equal groups.
    pub groups: usize,
    /// A token chooses within so many groups: those whose best two experts score the most.
    pub kept_groups: usize,
    /// Whether a token's weights are its chosen scores over their sum, and not the scores themselves.
    pub renormalises: bool,
    /// The factor of the weights.
    pub factor: f32,
}

/// What a [`Router`] has chosen.
#[derive(Clone, Debug)]
pub struct Routes {
    scores: Tensor,
    /// u32 `[tokens, chosen]`. Kernels index by it, so nothing else may write it.
    chosen: Tensor,
    weights: Tensor,
}

impl Routes {
    /// f32 `[tokens, chosen]`.
    pub fn weights(&self) -> &Tensor {
        &self.weights
    }

    /// f32 `[experts]`: each one's score, summed over the tokens.
    pub fn score_sums(&self) -> Result<Tensor> {
        let tensor = empty(self.scores.dim(1)?, DType::F32, self.scores.device())?;
        sum_rows(&self.scores, &Target { tensor: tensor.clone(), accumulate: false }).map(|()| tensor)
    }

    /// The order for the experts' products.
    pub fn dispatch(&self) -> Result<Dispatch> {
        Dispatch::new(&self.chosen, self.scores.dim(1)?, true)
    }

    /// The same order without padding, for rows that travel and are not multiplied.
    pub fn packed_dispatch(&self) -> Result<Dispatch> {
        Dispatch::new(&self.chosen, self.scores.dim(1)?, false)
    }
}

impl Router {
    /// The most experts. `cuda/router.cu` has the same limit.
    pub const MAX_EXPERTS: usize = 1024;

    /// The softmax's top `chosen`, renormalised.
    pub fn new(chosen: usize) -> Self {
        Self { chosen, is_sigmoid: false, logit_scale: 1.0, groups: 1, kept_groups: 1, renormalises: true, factor: 1.0 }
    }

    /// Fails unless it can choose among so many experts.
    pub fn check(&self, experts: usize) -> Result<()> {
        let Self { chosen, groups, kept_groups, .. } = *self;
        if !(1..=Self::MAX_EXPERTS).contains(&experts) {
            bail!("a router takes from 1 to {} experts, not {experts}", Self::MAX_EXPERTS)
        }
        let is_too_small = kept_groups < groups && experts < 2 * groups;
        if !(1..=groups).contains(&kept_groups) || !experts.is_multiple_of(groups) || is_too_small {
            bail!(
                "a router cannot keep {kept_groups} of {groups} equal groups of {experts} experts, with 2 or more in each"
            )
        }
        if !(1..=experts / groups * kept_groups).contains(&chosen) {
            bail!("a router cannot choose {chosen} of {} experts", experts / groups * kept_groups)
        }
        Ok(())
    }

    fn check_operands(&self, matrix: &Tensor, vectors: [Option<&Tensor>; 2]) -> Result<(usize, usize)> {
        let (tokens, experts) = check::matrix(OP, "the logits", matrix)?;
        self.check(experts)?;
        check::typed(OP, "the logits", matrix, &[DType::F32], matrix)?;
        let mut vectors = vectors.into_iter().flatten();
        vectors
            .try_for_each(|vector| check::like(OP, "a vector", vector, &[experts], matrix))
            .map(|()| (tokens, experts))
    }

    /// `bias` is added to the scores for the choice alone, and `scales` multiply the weights. Both are f32 `[experts]`.
    pub fn forward(&self, logits: &Tensor, bias: Option<&Tensor>, scales: Option<&Tensor>) -> Result<Routes> {
        let _span = crate::profile::op(OP);
        let (tokens, experts) = self.check_operands(logits, [bias, scales])?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(logits.device())? {
            let new = |width: usize, dtype| empty((tokens, width), dtype, logits.device());
            let (scores, weights) = (new(experts, DType::F32)?, new(self.chosen, DType::F32)?);
            let (chosen, (grid, own)) = (new(self.chosen, DType::U32)?, cuda::launch(self, logits, bias, scales)?);
            gpu.kernel("router", OP, []).launch(grid, &[&own, logits, &scores, &chosen, &weights])?;
            return Ok(Routes { scores, chosen, weights });
        }
        let (bias, scales) = (values_or(bias, 0.0, experts)?, values_or(scales, 1.0, experts)?);
        let (mut scores, mut chosen, mut weights) = (host::span::<f32>(logits)?.to_vec(), Vec::new(), Vec::new());
        for row in scores.chunks_mut(experts) {
            self.score(row);
            let own = self.choose(row, &bias);
            let factor = self.factor / self.divisor(row, &own);
            weights.extend(own.iter().map(|&expert| row[expert as usize] * factor * scales[expert as usize]));
            chosen.extend(own);
        }
        let (scores, shape) = (cpu::tensor(scores, (tokens, experts))?, (tokens, self.chosen));
        Ok(Routes {
            scores,
            chosen: Tensor::from_vec(chosen, shape, &Device::Cpu)?,
            weights: cpu::tensor(weights, shape)?,
        })
    }

    /// The logits' gradient. `slopes`, f32 `[experts]`, is a gradient that every token's scores get besides.
    pub fn backward(
        &self,
        Routes { scores, chosen, .. }: &Routes,
        d_weights: &Tensor,
        slopes: Option<&Tensor>,
        scales: Option<&Tensor>,
        scales_grad: Option<&Target>,
    ) -> Result<Tensor> {
        let _span = crate::profile::op("route_backward");
        let (tokens, experts) = self.check_operands(scores, [slopes, scales])?;
        check::shape(OP, "the routes", chosen, &[tokens, self.chosen])?;
        check::like(OP, "the weights' gradient", d_weights, chosen.dims(), scores)?;
        scales_grad
            .map_or(Ok(()), |target| check::flat(OP, "the scales' gradient", &target.tensor, experts, scores))?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(scores.device())? {
            let new = || empty(scores.shape(), DType::F32, scores.device());
            let (d_logits, terms) = (new()?, scales_grad.map(|_| new()).transpose()?);
            terms.iter().try_for_each(|terms| crate::fill(terms, 0.0))?;
            let ((grid, own), terms) = (cuda::launch(self, scores, None, scales)?, terms.as_ref());
            let kernel = gpu.kernel("router", "route_backward", []);
            kernel.launch(grid, &[&own, scores, chosen, d_weights, &slopes, &d_logits, &terms])?;
            return terms.zip(scales_grad).map_or(Ok(()), |(terms, target)| sum_rows(terms, target)).map(|()| d_logits);
        }
        let (slopes, scales) = (values_or(slopes, 0.0, experts)?, values_or(scales, 1.0, experts)?);
        let (mut d_logits, mut d_scales) = (slopes.repeat(tokens), vec![0.0; experts]);
        let (scores, chosen, d_weights) = (host::span(scores)?, host::span::<u32>(chosen)?, host::span(d_weights)?);
        for (token, (grads, scores)) in d_logits.chunks_mut(experts).zip(scores.chunks(experts)).enumerate() {
            let (own, d_weights) = (cpu::row(&chosen, self.chosen, token), cpu::row(&d_weights, self.chosen, token));
            let inverse = self.divisor(scores, own).recip();
            let terms = || own.iter().zip(d_weights).map(|(&expert, d): (_, &f32)| (expert as usize, d * self.factor));
            let mean: f32 = terms().map(|(expert, d)| d * scales[expert] * scores[expert] * inverse).sum();
            for (expert, d) in terms() {
                grads[expert] += (d * scales[expert] - if self.renormalises { mean } else { 0.0 }) * inverse;
                d_scales[expert] += d * scores[expert] * inverse;
            }
            let weighted = cpu::dot(grads, scores);
            for (grad, score) in grads.iter_mut().zip(scores) {
                *grad =
                    score * self.logit_scale * if self.is_sigmoid { *grad * (1.0 - score) } else { *grad - weighted };
            }
        }
        scales_grad.map_or(Ok(()), |target| target.store(&cpu::tensor(d_scales, experts)?))?;
        cpu::tensor(d_logits, (tokens, experts))
    }

    fn score(&self, row: &mut [f32]) {
        row.iter_mut().for_each(|logit| *logit *= self.logit_scale);
        if self.is_sigmoid {
            return row.iter_mut().for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp()));
        }
        let largest = cpu::max_of(row, |logit| logit);
        row.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
        let sum = cpu::sum_of(row, f64::from) as f32;
        row.iter_mut().for_each(|score| *score /= sum);
    }

    fn choose(&self, scores: &[f32], bias: &[f32]) -> Vec<u32> {
        // A token whose scores are not numbers still gets experts, so that its NaNs reach the loss.
        let mut keys: Vec<f32> = scores.iter().zip(bias).map(|(score, bias)| (score + bias).max(f32::MIN)).collect();
        if self.kept_groups < self.groups {
            let size = keys.len() / self.groups;
            let best_two = |group: &[f32]| {
                let best = take_largest(&mut group.to_vec(), 2);
                (group[best[0] as usize] + group[best[1] as usize]).max(f32::MIN)
            };
            let kept = take_largest(&mut Vec::from_iter(keys.chunks(size).map(best_two)), self.kept_groups);
            let others = (0..).zip(keys.chunks_mut(size)).filter(|(group, _)| !kept.contains(group));
            others.for_each(|(_, keys)| keys.fill(f32::NEG_INFINITY));
        }
        take_largest(&mut keys, self.chosen)
    }

    fn divisor(&self, scores: &[f32], chosen: &[u32]) -> f32 {
        if self.renormalises { chosen.iter().map(|&expert| scores[expert as usize]).sum::<f32>() + 1e-20 } else { 1.0 }
    }
}

fn take_largest(keys: &mut [f32], count: usize) -> Vec<u32> {
    let take = |_| {
        let at = (1..keys.len()).fold(0, |best, at| if keys[at] > keys[best] { at } else { best });
        keys[at] = f32::NEG_INFINITY;
        at as u32
    };
    (0..count).map(take).collect()
}

fn values_or(vector: Option<&Tensor>, default: f32, experts: usize) -> Result<Vec<f32>> {
    vector.map_or_else(|| Ok(vec![default; experts]), Tensor::to_vec1)
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Argument, Grid, address_or_null};

    /// `Router` of `cuda/router.cu`.
    #[repr(C)]
    pub struct Settings([u64; 2], [i32; 5], [f32; 2], [bool; 2]);

    impl Argument for Settings {}

    pub fn launch(
        of: &Router,
        on: &Tensor,
        bias: Option<&Tensor>,
        scales: Option<&Tensor>,
    ) -> Result<(Grid, Settings)> {
        const WARPS: usize = 4;
        let ((tokens, experts), vectors) = (on.dims2()?, [address_or_null(bias)?, address_or_null(scales)?]);
        let counts = [tokens, experts, of.chosen, of.groups, of.kept_groups].map(|count| count as i32);
        let settings = Settings(vectors, counts, [of.logit_scale, of.factor], [of.is_sigmoid, of.renormalises]);
        Ok((Grid::new(tokens.div_ceil(WARPS), 32 * WARPS), settings))
    }
}
