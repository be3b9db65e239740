//! What a network hands to an objective.

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels::{self as kernels, HeadTarget, Lookup};

use super::{Head, Labels, cross_entropy, likeliest, log_probabilities, on_host};

/// Where a prediction's logits come from.
pub(super) enum Logits {
    /// A head, which computes those of so many tokens at a time.
    Chunked(Head, usize),
    /// With the labels' smoothing.
    Whole(Tensor, f32),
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

impl std::fmt::Debug for Prediction {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Prediction({:?})", self.hidden)
    }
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
        Self::new(Logits::Whole(logits, 0.0), hidden, labels, false)
    }

    /// With its logits divided by `temperature`.
    pub fn at_temperature(self, temperature: f32) -> Result<Self> {
        let logits = match self.logits {
            unchanged if temperature == 1.0 => unchanged,
            Logits::Chunked(head, chunk) => {
                let (logit_scale, logit_cap) =
                    (head.logit_scale / temperature, head.logit_cap.map(|cap| cap / temperature));
                Logits::Chunked(Head { logit_scale, logit_cap, ..head }, chunk)
            }
            Logits::Whole(logits, smoothing) => Logits::Whole((logits / f64::from(temperature))?, smoothing),
        };
        Ok(Self { logits, ..self })
    }

    /// With this `share` of each label's probability spread evenly over all outputs, in cross-entropies and
    /// log-probabilities alike.
    pub fn with_label_smoothing(mut self, share: f32) -> Self {
        let (Logits::Chunked(Head { label_smoothing: own, .. }, _) | Logits::Whole(_, own)) = &mut self.logits;
        *own = share;
        self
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
            return cross_entropy::apply(head, *chunk, &self.hidden, (&self.labels, None), weight, sum);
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
            Logits::Whole(logits, smoothing) => log_probabilities::of_logits(logits, &self.labels, (*smoothing).into()),
        }
    }

    /// The log-probabilities of each sample's labels, outside the graph.
    pub fn sample_log_probabilities(&self) -> Result<Vec<Vec<f32>>> {
        self.check_whole_samples()?;
        on_host::by_sample(&self.log_probabilities()?, &self.labels)
    }

    /// Any `loss` of those, as an f32 scalar. It gets an f64 vector on the CPU for each sample, and gives a scalar.
    pub fn loss_of_log_probabilities(&self, loss: impl FnOnce(&[Tensor]) -> Result<Tensor>) -> Result<Tensor> {
        self.check_whole_samples()?;
        on_host::apply(&self.log_probabilities()?, &self.labels, loss)
    }

    /// For a head with one output: its values at each sample's labelled rows, outside the graph.
    pub fn sample_values(&self) -> Result<Vec<Vec<f32>>> {
        self.check_whole_samples()?;
        on_host::by_sample(&self.values()?, &self.labels)
    }

    /// Any `loss` of those, as for [log-probabilities](Self::loss_of_log_probabilities).
    pub fn loss_of_values(&self, loss: impl FnOnce(&[Tensor]) -> Result<Tensor>) -> Result<Tensor> {
        self.check_whole_samples()?;
        on_host::apply(&self.values()?, &self.labels, loss)
    }

    /// The generalised Jensen-Shannon divergence from what a `teacher` predicts for the same labels, summed over those:
    /// an f32 scalar. `beta` is the teacher's share of the mixture; 0 stands for `KL(teacher‖student)`, and 1 for the reverse.
    pub fn divergence(&self, teacher: &Self, beta: f32) -> Result<Tensor> {
        let (Logits::Chunked(head, chunk), Logits::Chunked(teachers, _)) = (&self.logits, &teacher.logits) else {
            bail!("a divergence needs heads that are plain matrices, with no adapter");
        };
        let (rows, labels) = teacher.labels.present();
        if !head.takes_one_pass() || labels != self.labels.present().1 {
            bail!("a divergence needs a head that is not in tiles, and a teacher with the same labels");
        }
        let hidden = kernels::embedding(&teacher.hidden, &Lookup::new(&rows, teacher.hidden.device())?)?;
        // Now, since ranks have different numbers of chunks.
        teachers.weight.expose()?;
        let logits = &|first, count| teachers.logits(&hidden.narrow(0, first, count)?);
        cross_entropy::apply(
            head,
            *chunk,
            &self.hidden,
            (&self.labels, Some(HeadTarget::Teacher { logits, beta })),
            1.0,
            None,
        )
    }

    fn check_whole_samples(&self) -> Result<()> {
        if self.is_shared {
            bail!("a sum over a sample needs all of its tokens on one rank: leave sequence parallelism out");
        }
        Ok(())
    }

    fn values(&self) -> Result<Tensor> {
        match &self.logits {
            Logits::Chunked(head, _) => head.outputs(&self.hidden),
            Logits::Whole(logits, _) => logits.to_dtype(DType::F32),
        }
    }

    /// For a head with one output: the summed squares of how far it is from the value of its sample, over the rows that
    /// have any label. An f32 scalar.
    pub fn squared_error(&self, of_samples: &[f32]) -> Result<Tensor> {
        let outputs = self.values()?;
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
        self.check_whole_samples()?;
        let of_rows = Tensor::from_iter(self.labels.places().map(|(sample, _)| sample as u32), values.device())?;
        Tensor::zeros(samples, values.dtype(), values.device())?.index_add(&of_rows, values, 0)
    }

    /// For a head of a few outputs, outside training: each labelled row's sample and position, and all of its logits.
    pub fn labelled_logits(&self) -> Result<impl Iterator<Item = ((usize, usize), Vec<f32>)>> {
        let rows = self.labels.rows.iter().zip(self.values()?.detach().to_vec2::<f32>()?);
        Ok(rows.filter_map(|((place, label), logits)| label.map(|_| (*place, logits))))
    }

    /// How many labels are their rows' likeliest, outside training.
    pub fn count_correct(&self) -> Result<usize> {
        let (rows, labels) = self.labels.present();
        let likeliest = match &self.logits {
            Logits::Chunked(head, chunk) => {
                let x = kernels::embedding(&self.hidden, &Lookup::new(&rows, self.hidden.device())?)?;
                likeliest::outputs(head, *chunk, &x)?
            }
            Logits::Whole(logits, _) => {
                let all = logits.argmax(1)?.to_vec1::<u32>()?;
                rows.iter().map(|&row| all[row as usize]).collect()
            }
        };
        Ok(likeliest.into_iter().zip(labels).filter(|(output, label)| output == label).count())
    }
}
