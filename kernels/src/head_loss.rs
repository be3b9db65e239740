//! The output head and its loss, a chunk of tokens at a time.

use candle_core::{D, DType, Result, Tensor, bail};
use rayon::prelude::*;

use crate::divergence::Divergence;
use crate::matmul::scaled_matmul_into;
use crate::{Target, check, cpu, empty, host, matmul_into};

/// What [`head_loss`] computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadOptions {
    /// The factor of the logits.
    pub logit_scale: f32,
    /// The bound that `tanh` then squeezes them under.
    pub logit_cap: Option<f32>,
    /// The share of each label's probability that is spread evenly over the vocabulary.
    pub label_smoothing: f32,
    /// The most tokens whose logits exist at once.
    pub chunk_tokens: usize,
    /// Whether to compute the gradient of `x`.
    pub input_grad: bool,
    /// Whether to compute the gradient of the weight.
    pub weight_grad: bool,
}

/// What a head's logits are compared with.
#[derive(Clone, Copy)]
pub enum HeadTarget<'a> {
    /// By the cross-entropy.
    Labels {
        /// One for each token.
        labels: &'a [u32],
        /// An f32 for each token, by which its part of the gradients is multiplied. The losses are not.
        weights: Option<&'a Tensor>,
    },
    /// By the generalised Jensen-Shannon divergence.
    Teacher {
        /// From the first of some tokens and their number, the teacher's logits for them.
        logits: &'a dyn Fn(usize, usize) -> Result<Tensor>,
        /// The teacher's share of the mixture. 0 stands for `KL(teacher‖student)`, and 1 for the reverse.
        beta: f32,
    },
}

/// The loss, and those of its gradients that were asked for.
#[derive(Clone, Debug)]
pub struct HeadLoss {
    /// An f32 scalar: the sum over tokens.
    pub loss_sum: Tensor,
    /// Its terms.
    pub losses: Tensor,
    /// With the shape and type of `x`.
    pub input_grad: Option<Tensor>,
    /// f32 `[vocabulary, width]`.
    pub weight_grad: Option<Tensor>,
}

/// Rows of logits start at multiples of this many elements, so that an odd vocabulary keeps the GEMMs aligned.
const ROW_ALIGNMENT: usize = 64;

/// What the logits' gradient, which is at most 1, is stored times in f16. Without it, the probabilities of most of a
/// large vocabulary would round to zero.
const F16_GAIN: f32 = 32768.0;

/// The summed cross-entropy of `logit_scale * x·weightᵀ` against one label a token, with its gradients. One buffer
/// holds a chunk's logits, and then their gradient.
pub fn head_loss(x: &Tensor, weight: &Tensor, labels: &[u32], options: &HeadOptions) -> Result<HeadLoss> {
    Ok(head_loss_against(x, weight, None, HeadTarget::Labels { labels, weights: None }, options)?.0)
}

/// [`head_loss`] of `logit_scale * (x·weightᵀ + bias)` against any target. If there is a bias and any gradient is asked for,
/// the second result is the bias's, in f32.
pub fn head_loss_against(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    target: HeadTarget,
    options: &HeadOptions,
) -> Result<(HeadLoss, Option<Tensor>)> {
    let _span = crate::profile::op("cross_entropy");
    let (tokens, width, vocabulary) = check_inputs(x, weight, target, options)?;
    let device = x.device();
    let input_grad = options.input_grad.then(|| empty((tokens, width), x.dtype(), device)).transpose()?;
    let weight_grad = options.weight_grad.then(|| empty((vocabulary, width), DType::F32, device)).transpose()?;
    bias.map_or(Ok(()), |bias| check::like("head_loss", "bias", bias, &[vocabulary], x))?;
    let bias_grad = bias.filter(|_| options.input_grad || options.weight_grad);
    let bias_grad = bias_grad.map(|_| empty(vocabulary, DType::F32, device)).transpose()?;
    if tokens == 0 {
        weight_grad.iter().chain(&bias_grad).try_for_each(|grad| crate::fill(grad, 0.0))?;
    }

    let (chunk_tokens, parts) = (options.chunk_tokens.min(tokens), parts(vocabulary));
    let buffer = empty((chunk_tokens, vocabulary.next_multiple_of(ROW_ALIGNMENT)), x.dtype(), device)?;
    let (labels, weights) = match target {
        HeadTarget::Labels { labels, weights } => (labels, weights),
        HeadTarget::Teacher { .. } => (&[0][..], None),
    };
    let (labels, losses) = (crate::memory::upload(labels, device)?, empty(tokens, DType::F32, device)?);
    // A column of ones makes the bias and its gradient products.
    let ones = bias.map(|_| empty((chunk_tokens, 1), x.dtype(), device)).transpose()?;
    ones.iter().try_for_each(|ones| crate::fill(ones, 1.0))?;
    // The gradient's factor is `logit_scale`: one part as it is stored, and the other in its products.
    let (stored, rest) = match x.dtype() {
        // Weights bring the loss scale, which serves the same end.
        DType::F16 if weights.is_none() => (F16_GAIN, options.logit_scale / F16_GAIN),
        _ => (options.logit_scale, 1.0),
    };
    for first in (0..tokens).step_by(options.chunk_tokens) {
        let count = chunk_tokens.min(tokens - first);
        let chunk = |tensor: &Tensor| tensor.narrow(0, first, count);
        let (x, padded) = (chunk(x)?, buffer.narrow(0, 0, count)?);
        for &(start, len) in &parts {
            let logits = Target { tensor: padded.narrow(1, start, len)?, accumulate: false };
            matmul_into(&x, &weight.narrow(0, start, len)?.t()?, &logits)?;
            if let Some((bias, ones)) = bias.zip(ones.as_ref()) {
                let logits = Target { accumulate: true, ..logits };
                matmul_into(&ones.narrow(0, 0, count)?, &bias.narrow(0, start, len)?.unsqueeze(0)?, &logits)?;
            }
        }
        if let HeadTarget::Teacher { logits, beta } = target {
            let (scale, cap) = (options.logit_scale, options.logit_cap.unwrap_or(0.0));
            let (vocabulary, differentiate) = (vocabulary as u32, (options.input_grad || options.weight_grad).into());
            let divergence = Divergence { beta, scale, cap, grad_scale: stored, vocabulary, differentiate };
            divergence.run(&padded, &logits(first, count)?, &chunk(&losses)?)?;
        } else {
            let (labels, weights) = (chunk(&labels)?, weights.map(chunk).transpose()?);
            cross_entropy(&padded, vocabulary, (&labels, weights.as_ref()), &chunk(&losses)?, stored, options)?;
        }
        for &(start, len) in &parts {
            let d_logits = padded.narrow(1, start, len)?;
            if let Some(input_grad) = &input_grad {
                let out = Target { tensor: chunk(input_grad)?, accumulate: start > 0 };
                scaled_matmul_into(rest, &d_logits, &weight.narrow(0, start, len)?, &out)?;
            }
            if let Some(weight_grad) = &weight_grad {
                let out = Target { tensor: weight_grad.narrow(0, start, len)?, accumulate: first > 0 };
                scaled_matmul_into(rest, &d_logits.t()?, &x, &out)?;
            }
            if let Some((bias_grad, ones)) = bias_grad.as_ref().zip(ones.as_ref()) {
                let out = Target { tensor: bias_grad.narrow(0, start, len)?.unsqueeze(0)?, accumulate: first > 0 };
                scaled_matmul_into(rest, &ones.narrow(0, 0, count)?.t()?, &d_logits, &out)?;
            }
        }
    }
    Ok((HeadLoss { loss_sum: sum(&losses)?, losses, input_grad, weight_grad }, bias_grad))
}

/// The starts and lengths of the parts of the vocabulary that get their own GEMMs. cuBLAS is four times slower unless
/// rows are whole multiples of 16 bytes, even when their stride is, so the last few tokens go apart.
fn parts(vocabulary: usize) -> Vec<(usize, usize)> {
    let rest = vocabulary % 8;
    [(0, vocabulary - rest), (vocabulary - rest, rest)].into_iter().filter(|&(_, len)| len > 0).collect()
}

fn check_inputs(
    x: &Tensor,
    weight: &Tensor,
    target: HeadTarget,
    options: &HeadOptions,
) -> Result<(usize, usize, usize)> {
    const OP: &str = "head_loss";
    check::compute_type(OP, x)?;
    let (vocabulary, width) = check::matrix(OP, "weight", weight)?;
    check::typed(OP, "weight", weight, &[x.dtype()], x)?;
    let tokens = if let HeadTarget::Labels { labels, .. } = target { labels.len() } else { x.dim(0)? };
    check::shape(OP, "x, with a row for each label,", x, &[tokens, width])?;
    match target {
        HeadTarget::Labels { labels, weights } => {
            if let Some(label) = labels.iter().find(|&&label| label as usize >= vocabulary) {
                bail!("{OP}: label {label} is past the end of the vocabulary, which has {vocabulary} tokens")
            }
            weights.map_or(Ok(()), |own| check::typed(OP, "the weights", own, &[DType::F32], x))?;
            weights.map_or(Ok(()), |own| check::like(OP, "the weights", own, &[tokens], own))?;
        }
        HeadTarget::Teacher { beta, .. } if !(0.0..=1.0).contains(&beta) => bail!("{OP}: beta must be from 0 to 1"),
        HeadTarget::Teacher { .. } => {}
    }
    if let Some(cap) = options.logit_cap.filter(|cap| !(cap.is_normal() && *cap > 0.0)) {
        bail!("{OP}: a cap must be above 0, not {cap}")
    }
    if !(0.0..1.0).contains(&options.label_smoothing) {
        bail!("{OP}: label smoothing must be at least 0 and below 1, not {}", options.label_smoothing)
    }
    if options.chunk_tokens == 0 {
        bail!("{OP}: chunk_tokens must be at least 1")
    }
    Ok((tokens, width, vocabulary))
}

/// Writes each row's loss. If any gradient is wanted, turns the first `vocabulary` columns into `grad_scale` times
/// that of the scaled logits.
fn cross_entropy(
    padded: &Tensor,
    vocabulary: usize,
    (labels, weights): (&Tensor, Option<&Tensor>),
    losses: &Tensor,
    grad_scale: f32,
    options: &HeadOptions,
) -> Result<()> {
    let (scale, differentiate) = (options.logit_scale, options.input_grad || options.weight_grad);
    let (stride, smoothing) = (padded.dim(1)?, options.label_smoothing);
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(padded.device())? {
        // A thread takes 32 logits at a time. Few rows are in flight, so that the second pass finds them in the caches.
        let threads = vocabulary.div_ceil(32).next_multiple_of(32).min(THREADS);
        let (name, cap) = options.logit_cap.map_or(("cross_entropy", 0.0), |cap| ("capped_cross_entropy", cap));
        return gpu.kernel("cross_entropy", name, [padded]).launch(
            crate::cuda::Grid::new(padded.dim(0)?, threads),
            &[
                padded,
                labels,
                &weights,
                losses,
                &scale,
                &cap,
                &smoothing,
                &grad_scale,
                &differentiate,
                &vocabulary,
                &stride,
            ],
        );
    }
    let weights = weights.map_or(Ok(vec![1.0; labels.elem_count()]), Tensor::to_vec1::<f32>)?;
    let (labels, rows) = (Vec::from_iter(labels.to_vec1::<u32>()?.into_iter().zip(weights)), cpu::task_rows(stride));
    host::write(padded, |logits: &mut [f32]| {
        host::write(losses, |losses: &mut [f32]| {
            let tasks = (logits.par_chunks_mut(rows * stride), labels.par_chunks(rows), losses.par_chunks_mut(rows));
            tasks.into_par_iter().for_each(|(logits, labels, losses)| {
                for ((logits, &(label, weight)), loss) in logits.chunks_mut(stride).zip(labels).zip(losses) {
                    let grad_scale = grad_scale * weight;
                    *loss = cpu::vectorised(
                        #[inline(always)]
                        || {
                            let (logits, label) = (&mut logits[..vocabulary], label as usize);
                            let Some(cap) = options.logit_cap else {
                                return row_loss(logits, (label, smoothing), scale, grad_scale, differentiate);
                            };
                            logits.iter_mut().for_each(|logit| *logit = cpu::tanh(*logit * (scale / cap)));
                            let squeezed = logits.to_vec();
                            let loss = row_loss(logits, (label, smoothing), cap, grad_scale, differentiate);
                            logits.iter_mut().zip(squeezed).for_each(|(grad, tanh)| *grad *= 1.0 - tanh * tanh);
                            loss
                        },
                    );
                }
            })
        })
    })?
}

#[inline(always)]
fn row_loss(
    logits: &mut [f32],
    (label, smoothing): (usize, f32),
    scale: f32,
    grad_scale: f32,
    differentiate: bool,
) -> f32 {
    let max = cpu::max_of(logits, |logit| logit * scale);
    let (mut margin, count) = (max - logits[label] * scale, logits.len() as f32);
    if smoothing > 0.0 {
        margin += smoothing * scale * (logits[label] - cpu::sum_of(logits, f64::from) as f32 / count);
    }
    for logit in logits.iter_mut() {
        *logit = cpu::exp(*logit * scale - max);
    }
    let sum = cpu::sum_of(logits, f64::from);
    if differentiate {
        let (factor, of_each) = (grad_scale / sum as f32, grad_scale * smoothing / count);
        let at_label = (f64::from(logits[label]) / sum - 1.0 + f64::from(smoothing)) as f32 * grad_scale;
        for logit in logits.iter_mut() {
            *logit = *logit * factor - of_each;
        }
        logits[label] = at_label - of_each;
    }
    sum.ln() as f32 + margin
}

/// Sums in f64 and in a fixed order.
fn sum(losses: &Tensor) -> Result<Tensor> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(losses.device())? {
        let (sum, count) = (empty((), DType::F32, losses.device())?, losses.elem_count());
        gpu.kernel("cross_entropy", "sum_losses", [])
            .launch(crate::cuda::Grid::new(1, THREADS), &[losses, &sum, &count])?;
        return Ok(sum);
    }
    cpu::tensor(vec![host::read(losses, |losses: &[f32]| cpu::sum_of(losses, f64::from))? as f32], ())
}

#[cfg(feature = "cuda")]
const THREADS: usize = 1024;

/// [`head_loss`]'s `loss_sum`, from all the logits at once.
pub fn twin(x: &Tensor, weight: &Tensor, labels: &[u32], options: &HeadOptions) -> Result<Tensor> {
    let mut logits = (x.matmul(&weight.t()?)? * f64::from(options.logit_scale))?;
    if let Some(cap) = options.logit_cap.map(f64::from) {
        logits = ((logits / cap)?.tanh()? * cap)?;
    }
    let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(D::Minus1)?)?;
    let at_labels = shifted.gather(&Tensor::from_slice(labels, (labels.len(), 1), x.device())?, D::Minus1)?;
    let smoothing = f64::from(options.label_smoothing);
    let wanted = ((at_labels * (1.0 - smoothing))? + (shifted.mean_keepdim(D::Minus1)? * smoothing)?)?;
    (shifted.exp()?.sum_keepdim(D::Minus1)?.log()? - wanted)?.sum_all()
}
