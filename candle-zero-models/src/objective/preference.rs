//! Learning from answers that were preferred or rejected, with TRL's losses and the names of its metrics.
//!
//! Where an objective takes pairs, the samples of a batch are a chosen answer and its rejected one in turn.

use candle_core::{Device, Result, Tensor, bail};

use super::only;
use crate::{Batch, Loss, Measures, Objective, Prediction};

/// One number for each sample, as a vector.
fn each(samples: &[Tensor], number: impl Fn(usize, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    Tensor::stack(&samples.iter().enumerate().map(|(at, own)| number(at, own)).collect::<Result<Vec<_>>>()?, 0)
}

/// The chosen answers' numbers, and the rejected ones'.
fn sides(all: &Tensor) -> Result<[Tensor; 2]> {
    if !all.elem_count().is_multiple_of(2) {
        bail!("this objective takes pairs, but the batch has {} samples", all.elem_count());
    }
    let pairs = all.reshape(((), 2))?;
    Ok([pairs.get_on_dim(1, 0)?, pairs.get_on_dim(1, 1)?])
}

fn margins(all: &Tensor) -> Result<Tensor> {
    sides(all).and_then(|[chosen, rejected]| chosen - rejected)
}

fn log_sigmoid(x: &Tensor) -> Result<Tensor> {
    let shift = x.detach().neg()?.relu()?;
    (shift.neg()?.exp()? + (x.neg()? - &shift)?.exp()?)?.log()?.neg()? - shift
}

fn wins(margins: &Tensor) -> Result<impl Iterator<Item = f64>> {
    Ok(margins.to_vec1::<f64>()?.into_iter().map(|margin| f64::from(margin > 0.0)))
}

fn of_pairs(log_probabilities: &Tensor, rewards: &Tensor) -> Result<Measures> {
    let mut measures = Measures::default();
    for (kind, all) in [("logps", log_probabilities), ("rewards", rewards)] {
        for (side, own) in ["chosen", "rejected"].into_iter().zip(sides(all)?) {
            measures.add(&format!("{kind}/{side}"), own.to_vec1()?);
        }
    }
    measures.add("rewards/margins", margins(rewards)?.to_vec1()?);
    measures.add("rewards/accuracies", wins(&margins(rewards)?)?);
    Ok(measures)
}

/// Each answer's log-probability, and how far that is above the reference's.
fn with_gains(answers: &[Tensor], batch: &Batch) -> Result<[Tensor; 2]> {
    let gain = |at, own: &Tensor| (own - batch.guidance().reference(at)?)?.sum_all();
    Ok([each(answers, |_, own| own.sum_all())?, each(answers, gain)?])
}

/// What DPO makes of a pair's margin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DpoLoss {
    /// `-log σ(β · margin)`.
    Sigmoid,
    /// `max(0, 1 - β · margin)`.
    Hinge,
    /// The square of how far the margin of the means over tokens is from `1 / 2β`.
    Ipo,
}

/// Direct preference optimization, on pairs.
#[derive(Clone, Copy, Debug)]
pub struct Dpo {
    /// The higher, the nearer the model stays to its reference.
    pub beta: f64,
    /// Its form.
    pub loss: DpoLoss,
}

impl Objective for Dpo {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let mut measures = Measures::default();
        let sum = only(predictions)?.loss_of_log_probabilities(|answers| {
            let [own, gains] = with_gains(answers, batch)?;
            let rewards = (&gains * self.beta)?;
            measures = of_pairs(&own, &rewards)?;
            let lengths = Tensor::from_iter(answers.iter().map(|own| own.elem_count() as f64), &Device::Cpu)?;
            match self.loss {
                DpoLoss::Sigmoid => log_sigmoid(&margins(&rewards)?)?.neg(),
                DpoLoss::Hinge => (1.0 - margins(&rewards)?)?.relu(),
                DpoLoss::Ipo => (margins(&(gains / lengths)?)? - 0.5 / self.beta)?.sqr(),
            }?
            .sum_all()
        })?;
        Ok(Loss::new(sum, batch.samples().len() / 2).with_measures(measures))
    }
}

/// Kahneman-Tversky optimization, on single answers. Their [values](crate::Guidance::values) are 1 if they are desirable,
/// and otherwise 0.
#[derive(Clone, Copy, Debug)]
pub struct Kto {
    /// As DPO's.
    pub beta: f64,
    /// Of a desirable answer's loss, and of an undesirable one's.
    pub weights: [f64; 2],
}

impl Objective for Kto {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let (samples, mut measures) = (batch.samples().len(), Measures::default());
        let side_of =
            Vec::from_iter(batch.guidance().values_of(samples)?.iter().map(|&value| usize::from(value == 0.0)));
        let by_side = |both: [f64; 2]| Tensor::from_iter(side_of.iter().map(|&side| both[side]), &Device::Cpu);
        let sum = only(predictions)?.loss_of_log_probabilities(|answers| {
            let [own, gains] = with_gains(answers, batch)?;
            for (kind, all) in [("logps", own.to_vec1::<f64>()?), ("rewards", (&gains * self.beta)?.to_vec1()?)] {
                for (side, name) in ["chosen", "rejected"].into_iter().enumerate() {
                    let own = all.iter().zip(&side_of).filter(|(_, own)| **own == side).map(|(value, _)| *value);
                    measures.add(&format!("{kind}/{name}"), own);
                }
            }
            let signed = ((gains - batch.guidance().baseline)? * by_side([-self.beta, self.beta])?)?;
            (log_sigmoid(&signed)?.exp()? * by_side(self.weights)?)?.sum_all()
        })?;
        Ok(Loss::new(sum, samples).with_measures(measures))
    }
}

/// Odds ratio preference optimization, on pairs, with no reference. A chosen sample has labels for its prompt too, and the
/// samples' [values](crate::Guidance::values) are the lengths of their answers.
#[derive(Clone, Copy, Debug)]
pub struct Orpo {
    /// The weight of the odds ratio beside the cross-entropy, which has the batch's [word weight](Batch::with_word_weight).
    pub beta: f64,
}

impl Objective for Orpo {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let (samples, mut measures) = (batch.samples().len(), Measures::default());
        let lengths = batch.guidance().values_of(samples)?;
        let sum = only(predictions)?.loss_of_log_probabilities(|all| {
            let of_answer = |at: usize, own: &Tensor| {
                let length = own.elem_count().min(lengths[at] as usize);
                own.narrow(0, own.elem_count() - length, length)?.mean_all()
            };
            let means = each(all, of_answer)?;
            // An answer that is certain, to f32, would have infinite odds.
            let odds = margins(&(&means - (1.0 - means.exp()?)?.maximum(1e-12)?.log()?)?)?;
            let words = Tensor::cat(&Vec::from_iter(all.iter().step_by(2)), 0)?.neg()?;
            measures = of_pairs(&means, &(&means * self.beta)?)?;
            let ratios = log_sigmoid(&odds)?;
            for (name, own) in [("nll_loss", &words), ("log_odds_chosen", &odds), ("log_odds_ratio", &ratios)] {
                measures.add(name, own.to_vec1()?);
            }
            let weight = batch.word_weight.unwrap_or((samples / 2) as f64 / words.elem_count() as f64);
            (words.sum_all()? * weight)? - ratios.sum_all()? * self.beta
        })?;
        Ok(Loss::new(sum, samples / 2).with_measures(measures))
    }
}

/// Trains a model with one output to score the chosen text of each pair above the rejected one, by the chosen one's
/// [value](crate::Guidance::values) if there are any.
#[derive(Clone, Copy, Debug, Default)]
pub struct RewardRanking;

impl Objective for RewardRanking {
    fn loss(&self, predictions: &[Prediction], batch: &Batch) -> Result<Loss> {
        let mut measures = Measures::default();
        let sum = only(predictions)?.loss_of_values(|texts| {
            let scores = Tensor::cat(texts, 0)?;
            let margins = margins(&scores)?;
            measures.add("accuracy", wins(&margins)?);
            measures.add("margin", margins.to_vec1()?);
            measures.add("mean_reward", scores.to_vec1()?);
            let wanted =
                (0..margins.elem_count()).map(|pair| batch.guidance().values.get(2 * pair).copied().unwrap_or(0.0));
            log_sigmoid(&(&margins - Tensor::from_iter(wanted, &Device::Cpu)?)?)?.sum_all()?.neg()
        })?;
        Ok(Loss::new(sum, batch.samples().len() / 2).with_measures(measures))
    }
}
