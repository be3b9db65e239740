//! What a network hands to an objective.

use candle_core::{DType, Result, Tensor, bail};

use super::{Head, Labels, cross_entropy, log_probabilities};

/// Where a prediction's logits come from.
pub(super) enum Logits {
    /// A head, which computes those of so many tokens at a time.
    Chunked(Head, usize),
    Whole(Tensor),
}

/// Hidden states with their head and their labels, of which an objective makes a loss.
///
/// Every rank must ask the same of it, even if it has no label.
pub struct Prediction {
    logits: Logits,
    hidden: Tensor,
    labels: Labels,
    is_shared: bool,
}

impl Prediction {
    pub(super) fn new(logits: Logits, hidden: Tensor, labels: Labels, is_shared: bool) -> Result<Self> {
        let ((rows, _), given) = (hidden.dims2()?, labels.rows.len());
        if rows != given {
            bail!("cross-entropy needs one label for each of the {rows} rows, but got {given}");
        }
        Ok(Self { logits, hidden, labels, is_shared })
    }

    /// For a head that is not a [`Head`], and has made `[rows, outputs]` logits of `hidden` in candle's graph.
    pub fn of_logits(logits: Tensor, hidden: Tensor, labels: Labels) -> Result<Self> {
        Self::new(Logits::Whole(logits), hidden, labels, false)
    }

    /// `[rows, width]`: what the head reads.
    pub fn hidden(&self) -> &Tensor {
        &self.hidden
    }

    /// The number of labels. Ranks that share a batch each count all of them.
    pub fn targets(&self) -> usize {
        self.labels.targets
    }

    /// `weight` times the summed cross-entropy, added to any `sum` so far: an f32 scalar. Rows without a label cost
    /// nothing.
    pub fn cross_entropy(&self, weight: f32, sum: Option<&Tensor>) -> Result<Tensor> {
        if let Logits::Chunked(head, chunk) = &self.logits
            && head.takes_one_pass()
        {
            return cross_entropy::apply(head, *chunk, &self.hidden, &self.labels, weight, sum);
        }
        let own = (self.log_probabilities()?.to_dtype(DType::F64)?.sum_all()? * -f64::from(weight))?;
        sum.into_iter().try_fold(own.to_dtype(DType::F32)?, |own, sum| own + sum)
    }

    /// f32 `[rows]`: the log-probability of each row's label, or 0 if it has none. Any weight for each token, or any
    /// function of them, can be applied with candle's ops. That takes one more matrix product than
    /// [`cross_entropy`](Self::cross_entropy).
    pub fn log_probabilities(&self) -> Result<Tensor> {
        match &self.logits {
            Logits::Chunked(head, chunk) => log_probabilities::apply(head, *chunk, &self.hidden, &self.labels),
            Logits::Whole(logits) => log_probabilities::of_logits(logits, &self.labels),
        }
    }

    /// For a head with one output: the summed squares of how far it is from the value of its sample, over the rows that
    /// have any label. An f32 scalar.
    pub fn squared_error(&self, of_samples: &[f32]) -> Result<Tensor> {
        let outputs = match &self.logits {
            Logits::Chunked(head, _) => head.outputs(&self.hidden)?,
            Logits::Whole(logits) => logits.to_dtype(DType::F32)?,
        };
        let of_row = |&((sample, _), label): &((usize, usize), Option<u32>)| match label.and(of_samples.get(sample)) {
            Some(&value) => (value, 1f32),
            None => (0.0, 0.0),
        };
        let (wanted, counts): (Vec<f32>, Vec<f32>) = self.labels.rows.iter().map(of_row).unzip();
        let errors = (outputs.squeeze(1)? - Tensor::new(wanted, outputs.device())?)?;
        (errors.sqr()? * Tensor::new(counts, outputs.device())?)?.sum_all()
    }

    /// From a value for each row, `[samples]`: their sums over each of the batch's `samples`.
    pub fn sums_by_sample(&self, values: &Tensor, samples: usize) -> Result<Tensor> {
        if self.is_shared {
            bail!("a sum over a sample needs all of its tokens on one rank: leave sequence parallelism out");
        }
        let of_rows = Tensor::from_iter(self.labels.places().map(|(sample, _)| sample as u32), values.device())?;
        Tensor::zeros(samples, values.dtype(), values.device())?.index_add(&of_rows, values, 0)
    }

    /// How many labels are their rows' likeliest, outside training. It holds all logits, so it is for a few classes.
    pub fn count_correct(&self) -> Result<usize> {
        let logits = match &self.logits {
            Logits::Chunked(head, _) => head.logits(&self.hidden)?,
            Logits::Whole(logits) => logits.clone(),
        };
        let likeliest = logits.to_dtype(DType::F32)?.argmax(1)?.to_vec1::<u32>()?;
        Ok(likeliest.into_iter().zip(&self.labels.rows).filter(|&(class, (_, label))| Some(class) == *label).count())
    }
}
