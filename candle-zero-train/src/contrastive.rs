//! The loss of an embedding model: each anchor must find its positive among the positives and negatives of the whole
//! global batch. It is sentence-transformers' `MultipleNegativesRankingLoss`.
//!
//! # Note: micro-batches
//!
//! The loss needs all embeddings at once, but only those. So every rank gets them all, works out their gradient, and
//! hands each micro-batch its part. With several micro-batches, a first forward without gradients finds the embeddings.

use candle_core::{DType, Result, Tensor, Var, bail};
use candle_zero::{Engine, MicroBatch, Step};
use candle_zero_kernels as kernels;
use candle_zero_models::{Batch, Model, Regularization, Sample};

use crate::Dataset;
use crate::evaluation::Scores;

/// Cosines lie between -1 and 1, which is too narrow for a softmax.
const SCALE: f64 = 20.0;
/// An evaluation ranks the texts of at most so many rows at a time, whatever the batch size is.
const RANKED_ROWS: usize = 2048;

pub(crate) fn normalized(embeddings: &Tensor) -> Result<Tensor> {
    embeddings.broadcast_div(&(embeddings.sqr()?.sum_keepdim(1)? + 1e-24)?.sqrt()?)
}

/// `[rows, rows * (texts - 1)]`, from the embeddings of rows of so many `texts` each.
fn similarities(embeddings: &Tensor, texts: usize) -> Result<Tensor> {
    let width = embeddings.dim(1)?;
    let rows = normalized(embeddings)?.reshape(((), texts, width))?;
    let (anchors, candidates) = (rows.narrow(1, 0, 1)?, rows.narrow(1, 1, texts - 1)?);
    anchors.contiguous()?.reshape(((), width))?.matmul(&candidates.contiguous()?.reshape(((), width))?.t()?)? * SCALE
}

/// That of each row.
fn losses(similarities: &Tensor, texts: usize) -> Result<Tensor> {
    let rows = similarities.dim(0)?;
    let positives = Tensor::from_iter((0..rows).map(|row| (row * (texts - 1)) as u32), similarities.device())?;
    candle_nn::ops::log_softmax(similarities, 1)?.gather(&positives.unsqueeze(1)?, 1)?.squeeze(1)?.neg()
}

/// All of so many embeddings in f32, from those of this rank's micro-batches, each with the place of its first.
fn joined(engine: &Engine, count: usize, width: usize, own: &[(usize, Tensor)]) -> Result<Tensor> {
    let mut all = vec![0.0; count * width];
    for (first, part) in own {
        let values = part.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        all[first * width..].iter_mut().zip(values).for_each(|(place, value)| *place = value.into());
    }
    let all = Vec::from_iter(engine.group().sum(&all)?.into_iter().map(|value| value as f32));
    Tensor::from_vec(all, (count, width), engine.device())
}

/// The same from the embeddings of each of the `micro_batches`, whose rows have so many `texts`.
fn of_all_ranks<T>(
    engine: &Engine,
    micro_batches: &[MicroBatch<T>],
    own: Vec<Tensor>,
    [rows, texts]: [usize; 2],
) -> Result<Tensor> {
    let Some(width) = own.first().map(|first| first.dim(1)).transpose()? else { bail!("there is no text to embed") };
    let counted = micro_batches.iter().zip(own).filter(|(batch, _)| !batch.is_filler());
    joined(engine, rows * texts, width, &Vec::from_iter(counted.map(|(batch, own)| (batch.first() * texts, own))))
}

/// Outside training. Every rank must call it, and all get the same.
pub(crate) fn embed_all(engine: &Engine, model: &Model, samples: &[Sample], each: usize) -> Result<Tensor> {
    let micro_batches = engine.micro_batches(samples, each);
    let embed =
        |own: &MicroBatch<Sample>| engine.no_grad(|| model.embed(&Batch::evaluation(own.rows().iter().cloned())));
    of_all_ranks(engine, &micro_batches, micro_batches.iter().map(embed).collect::<Result<_>>()?, [samples.len(), 1])
}

/// Trains on one global batch, whose `rows` have equally many samples, each with its dropout key.
pub(crate) fn step(
    engine: &mut Engine,
    model: &Model,
    rows: &[Vec<(Sample, u64)>],
    rows_each: usize,
    regularization: Regularization,
) -> Result<Step> {
    let (micro_batches, texts) =
        (engine.micro_batches(&Vec::from_iter(rows), rows_each), rows.first().map_or(2, Vec::len));
    let embed = |own: &MicroBatch<&Vec<(Sample, u64)>>| {
        model.embed(&Batch::training(own.rows().iter().copied().flatten().cloned()).regularized(regularization))
    };
    // Each row's loss, and the gradient of their sum.
    let settle = |engine: &Engine, own: Vec<Tensor>| {
        let all = Var::from_tensor(&of_all_ranks(engine, &micro_batches, own, [rows.len(), texts])?)?;
        let losses = losses(&similarities(&all, texts)?, texts)?;
        let Some(gradient) = losses.sum_all()?.backward()?.remove(&all) else {
            bail!("the embeddings have no gradient")
        };
        Ok((losses.detach(), gradient.detach()))
    };
    let ahead =
        (micro_batches.len() > 1).then(|| settle(engine, engine.forward_each(&micro_batches, embed)?)).transpose()?;
    engine.accumulate_step(&micro_batches, |engine, own| {
        let (embeddings, first, len) = (embed(own)?, own.first(), own.rows().len());
        let (losses, gradient) = ahead.clone().map_or_else(|| settle(engine, vec![embeddings.clone()]), Ok)?;
        let (slopes, dtype) = (gradient.narrow(0, first * texts, len * texts)?.contiguous()?, embeddings.dtype());
        let backward = move |dy: &Tensor| kernels::converted(&slopes, Some(dy), dtype);
        Ok((candle_zero::with_input_backward(losses.narrow(0, first, len)?.sum_all()?, &embeddings, backward)?, len))
    })
}

/// Besides the loss: how often an anchor's positive comes first, and the mean reciprocal of its rank.
pub(crate) fn evaluate(engine: &Engine, model: &Model, data: &Dataset, rows_each: usize) -> Result<Scores> {
    let (texts, rows) = (data.samples_a_row(), data.len() / data.samples_a_row());
    let (blocks, mut sums) = (rows.div_ceil(RANKED_ROWS), [0.0; 3]);
    for block in 0..blocks {
        let indices = rows * block / blocks * texts..rows * (block + 1) / blocks * texts;
        let samples = Vec::from_iter(indices.map(|index| data.sample(index)));
        let all = similarities(&embed_all(engine, model, &samples, rows_each.saturating_mul(texts))?, texts)?;
        sums[0] += losses(&all, texts)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum::<f64>();
        for (row, own) in samples.chunks(texts).enumerate() {
            let scores = all.get(row)?.to_vec1::<f32>()?;
            // A tie counts against the model, unless it is with the same text in another row.
            let rivals = samples.chunks(texts).flat_map(|other| &other[1..]).zip(&scores);
            let is_ahead = |(other, score): &(&Sample, &f32)| {
                score.partial_cmp(&&scores[row * (texts - 1)]).is_none_or(|order| order.is_ge()) && **other != own[1]
            };
            let rank = 1 + rivals.filter(is_ahead).count();
            (sums[1], sums[2]) = (sums[1] + f64::from(rank == 1), sums[2] + 1.0 / rank as f64);
        }
    }
    let [loss, accuracy, mrr] = sums.map(|sum| sum / rows as f64);
    Ok(Scores { loss, named: [("accuracy".to_owned(), accuracy), ("mrr".to_owned(), mrr)].into() })
}
