//! The objective of a run, with TRL's names and defaults.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_zero_models::{
    CrossEntropy, Distillation, Dpo, DpoLoss, Draw, Grpo, GrpoMean, Kto, Objective, Orpo, Quantize, RewardRanking,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::Reward;
use crate::data::RowKind;

/// What a run trains for. It decides what the rows are, and which other model runs beside the trained one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ObjectiveKind {
    /// The labels, by the task's own loss.
    #[default]
    Sft,
    /// [`Dpo`], on pairs, against a reference.
    Dpo,
    /// [`Kto`], on labelled answers, against a reference.
    Kto,
    /// [`Orpo`], on pairs.
    Orpo,
    /// [`RewardRanking`], on pairs. The model gets a head that gives a score.
    Reward,
    /// [`Distillation`], on the rows of supervised training, from a teacher.
    Distill,
    /// [`Grpo`], on prompts or on stored completions.
    Grpo,
}

impl ObjectiveKind {
    /// TRL's peak rate for it, if that is not transformers'. The command takes it unless a rate is given.
    pub fn learning_rate(self) -> Option<f64> {
        match self {
            Self::Sft | Self::Distill => None,
            Self::Reward => Some(1e-4),
            Self::Dpo | Self::Kto | Self::Orpo | Self::Grpo => Some(1e-6),
        }
    }

    /// As `--objective` has it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn rows(self) -> Option<RowKind> {
        match self {
            Self::Sft | Self::Distill => None,
            Self::Dpo | Self::Orpo => Some(RowKind::Pairs),
            Self::Reward => Some(RowKind::WholePairs),
            Self::Kto => Some(RowKind::Labelled),
            Self::Grpo => Some(RowKind::Rewarded),
        }
    }

    /// Whether a row is a chosen and a rejected answer. It then has an accuracy.
    pub fn takes_pairs(self) -> bool {
        matches!(self, Self::Dpo | Self::Orpo | Self::Reward)
    }
}

/// A form of DPO's loss, or of GRPO's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LossType {
    /// [`DpoLoss::Sigmoid`], DPO's default.
    Sigmoid,
    /// [`DpoLoss::Hinge`].
    Hinge,
    /// [`DpoLoss::Ipo`].
    Ipo,
    /// [`GrpoMean::Tokens`], GRPO's default.
    Dapo,
    /// [`GrpoMean::FixedLength`].
    DrGrpo,
    /// [`GrpoMean::Completions`].
    Grpo,
}

/// Whose standard deviation a reward's distance from its prompt's mean is divided by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScaleRewards {
    /// That of the prompt's rewards.
    #[default]
    Group,
    /// That of the step's.
    Batch,
    /// It is not divided.
    None,
}

/// A loss of your own, on the rows and with the reference or the teacher of the run's [`ObjectiveKind`].
#[derive(Clone)]
pub struct OwnLoss(pub Arc<dyn Objective + Send>);

impl std::fmt::Debug for OwnLoss {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("OwnLoss")
    }
}

/// The objective and its settings. One that is `None` has TRL's default, and one that the objective lacks is an error.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Alignment {
    /// What the run trains for.
    pub objective: ObjectiveKind,
    /// In place of that one's loss. Supervised training is still evaluated by the task's own.
    pub own_loss: Option<OwnLoss>,
    /// 0.1, but 0.5 for distillation and 0 for GRPO.
    pub beta: Option<f64>,
    /// For DPO and GRPO.
    pub loss_type: Option<LossType>,
    /// KTO's, 1.
    pub desirable_weight: Option<f64>,
    /// KTO's, 1.
    pub undesirable_weight: Option<f64>,
    /// Run the reference over all rows before training and keep its log-probabilities, so that it takes no memory later.
    pub precompute_ref_log_probs: bool,
    /// A folder or a Hub id, with the same vocabulary.
    pub teacher_model: Option<String>,
    /// What the teacher is held in.
    pub teacher_quantize: Option<Quantize>,
    /// What scores GRPO's completions, unless the rows bring both.
    pub rewards: Vec<Reward>,
    /// One for each, 1.
    pub reward_weights: Vec<f64>,
    /// The seconds that a [program](Reward::Program) has for a step's completions, 600.
    pub reward_timeout: Option<u64>,
    /// For GRPO's advantages.
    pub scale_rewards: Option<ScaleRewards>,
    /// The completions of each prompt, 8.
    pub num_generations: Option<usize>,
    /// The most tokens of one, 512.
    pub max_completion_length: Option<usize>,
    /// Of GRPO's sampling and of its log-probabilities, 1.
    pub temperature: Option<f32>,
    /// See [`Draw`].
    pub top_k: Option<u32>,
    /// See [`Draw`].
    pub top_p: Option<f32>,
    /// See [`Sampling::max_sequences`](candle_zero_models::Sampling::max_sequences).
    pub max_num_seqs: Option<usize>,
}

impl Alignment {
    /// With its default.
    pub fn beta(&self) -> f64 {
        self.beta.unwrap_or(match self.objective {
            ObjectiveKind::Distill => 0.5,
            ObjectiveKind::Grpo => 0.0,
            _ => 0.1,
        })
    }

    pub(crate) fn completion_length(&self) -> usize {
        self.max_completion_length.unwrap_or(512)
    }

    fn kto_weights(&self) -> [f64; 2] {
        [self.desirable_weight, self.undesirable_weight].map(|own| own.unwrap_or(1.0))
    }

    pub(crate) fn draw(&self) -> Draw {
        Draw {
            temperature: self.temperature.unwrap_or(1.0),
            top_p: self.top_p.unwrap_or(1.0),
            top_k: self.top_k.unwrap_or(0),
        }
    }

    pub(crate) fn has_reference(&self) -> bool {
        matches!(self.objective, ObjectiveKind::Dpo | ObjectiveKind::Kto)
            || (self.objective == ObjectiveKind::Grpo && self.beta() != 0.0)
    }

    /// The first setting that is only for sampling, if any is set.
    pub(crate) fn for_sampling(&self) -> Option<&'static str> {
        let all = [
            ("--reward-funcs", !self.rewards.is_empty()),
            ("--reward-weights", !self.reward_weights.is_empty()),
            ("--reward-timeout", self.reward_timeout.is_some()),
            ("--top-k", self.top_k.is_some()),
            ("--top-p", self.top_p.is_some()),
            ("--max-num-seqs", self.max_num_seqs.is_some()),
        ];
        all.into_iter().find(|(_, is_set)| *is_set).map(|(flag, _)| flag)
    }

    pub(crate) fn check(&self) -> Result<()> {
        use ObjectiveKind::{Distill, Dpo, Grpo, Kto, Orpo};
        let settings: [(&str, bool, &[ObjectiveKind]); 12] = [
            ("--beta", self.beta.is_some(), &[Dpo, Kto, Orpo, Distill, Grpo]),
            ("--loss-type", self.loss_type.is_some(), &[Dpo, Grpo]),
            ("--desirable-weight", self.desirable_weight.is_some(), &[Kto]),
            ("--undesirable-weight", self.undesirable_weight.is_some(), &[Kto]),
            ("--precompute-ref-log-probs", self.precompute_ref_log_probs, &[Dpo, Kto, Grpo]),
            ("--teacher-model", self.teacher_model.is_some(), &[Distill]),
            ("--teacher-quantize", self.teacher_quantize.is_some(), &[Distill]),
            ("--scale-rewards", self.scale_rewards.is_some(), &[Grpo]),
            ("--num-generations", self.num_generations.is_some(), &[Grpo]),
            ("--max-completion-length", self.max_completion_length.is_some(), &[Grpo]),
            ("--temperature", self.temperature.is_some(), &[Grpo]),
            (self.for_sampling().unwrap_or_default(), self.for_sampling().is_some(), &[Grpo]),
        ];
        if let Some((flag, _, kinds)) =
            settings.iter().find(|(_, is_set, kinds)| *is_set && !kinds.contains(&self.objective))
        {
            let kinds = Vec::from_iter(kinds.iter().map(|kind| kind.name())).join(" or ");
            bail!("{flag} is for --objective {kinds}, and this run's is {}", self.objective.name());
        }
        let (beta, name) = (self.beta(), self.objective.name());
        match self.objective {
            Distill if !(0.0..=1.0).contains(&beta) => bail!("--beta must be from 0 to 1 for distill, not {beta}"),
            Dpo | Kto if !(beta > 0.0 && beta.is_finite()) => bail!("--beta must be above 0 for {name}, not {beta}"),
            Kto if self.kto_weights() == [0.0; 2] => {
                bail!("--desirable-weight and --undesirable-weight cannot both be 0")
            }
            Distill if self.teacher_model.is_none() => bail!("--objective distill needs --teacher-model"),
            _ => {}
        }
        let weights =
            [("--desirable-weight", self.desirable_weight), ("--undesirable-weight", self.undesirable_weight)];
        for (flag, value) in weights.into_iter().chain([("--beta", self.beta)]) {
            if let Some(value) = value.filter(|value| !(*value >= 0.0 && value.is_finite())) {
                bail!("{flag} must be a number of at least 0, not {value}");
            }
        }
        if self.precompute_ref_log_probs && !self.has_reference() {
            bail!("--precompute-ref-log-probs needs a reference, which GRPO has only with a --beta above 0");
        }
        if self.num_generations.is_some_and(|count| count < 2) || self.temperature == Some(0.0) {
            bail!(
                "GRPO compares a prompt's completions: --num-generations must be at least 2, and --temperature above 0"
            );
        }
        if [self.max_completion_length, self.max_num_seqs].contains(&Some(0)) {
            bail!("--max-completion-length and --max-num-seqs must be at least 1");
        }
        let weighs_all =
            self.reward_weights.len() == self.rewards.len() && self.reward_weights.iter().all(|own| own.is_finite());
        if !(self.reward_weights.is_empty() || weighs_all) {
            bail!("--reward-weights needs a number for each of the {} --reward-funcs", self.rewards.len());
        }
        if self.reward_timeout.is_some() && !self.rewards.iter().any(|reward| matches!(reward, Reward::Program(_))) {
            tracing::warn!("--reward-timeout has no effect: no reward is a program");
        }
        self.draw().check().and(self.loss().map(drop))
    }

    pub(crate) fn loss(&self) -> Result<Arc<dyn Objective + Send>> {
        let beta = self.beta();
        let (dpo, grpo) = (|loss| Arc::new(Dpo { beta, loss }), |mean| Arc::new(Grpo { beta, mean }));
        Ok(match (self.objective, self.loss_type) {
            _ if let Some(own) = &self.own_loss => own.0.clone(),
            (ObjectiveKind::Sft, _) => Arc::new(CrossEntropy),
            (ObjectiveKind::Dpo, None | Some(LossType::Sigmoid)) => dpo(DpoLoss::Sigmoid),
            (ObjectiveKind::Dpo, Some(LossType::Hinge)) => dpo(DpoLoss::Hinge),
            (ObjectiveKind::Dpo, Some(LossType::Ipo)) => dpo(DpoLoss::Ipo),
            (ObjectiveKind::Dpo, _) => bail!("DPO's --loss-type is sigmoid, hinge or ipo"),
            (ObjectiveKind::Grpo, None | Some(LossType::Dapo)) => grpo(GrpoMean::Tokens),
            (ObjectiveKind::Grpo, Some(LossType::DrGrpo)) => grpo(GrpoMean::FixedLength(self.completion_length())),
            (ObjectiveKind::Grpo, Some(LossType::Grpo)) => grpo(GrpoMean::Completions),
            (ObjectiveKind::Grpo, _) => bail!("GRPO's --loss-type is dapo, dr_grpo or grpo"),
            (ObjectiveKind::Kto, _) => Arc::new(Kto { beta, weights: self.kto_weights() }),
            (ObjectiveKind::Orpo, _) => Arc::new(Orpo { beta }),
            (ObjectiveKind::Reward, _) => Arc::new(RewardRanking),
            (ObjectiveKind::Distill, _) => Arc::new(Distillation { beta }),
        })
    }

    /// What a checkpoint records of those that may change at a resume, each with its key and its flag.
    pub(crate) fn adjustable(&self) -> Vec<(&'static str, &'static str, Value)> {
        let Draw { temperature, top_p, top_k } = self.draw();
        let usual_loss = match self.objective {
            ObjectiveKind::Dpo => Some(LossType::Sigmoid),
            ObjectiveKind::Grpo => Some(LossType::Dapo),
            _ => None,
        };
        vec![
            ("beta", "--beta", json!(self.beta())),
            ("loss_type", "--loss-type", json!(self.loss_type.or(usual_loss))),
            ("kto_weights", "KTO's weights", json!(self.kto_weights())),
            ("teacher_model", "--teacher-model", json!(self.teacher_model)),
            ("teacher_quantize", "--teacher-quantize", json!(self.teacher_quantize)),
            ("rewards", "--reward-funcs", self.rewards.iter().map(Reward::recorded).collect()),
            ("reward_weights", "--reward-weights", json!(self.reward_weights)),
            ("scale_rewards", "--scale-rewards", json!(self.scale_rewards.unwrap_or_default())),
            ("max_completion_length", "--max-completion-length", json!(self.completion_length())),
            ("sampling", "the temperature, top-k and top-p", json!(format!("{temperature}, {top_k}, {top_p}"))),
        ]
    }
}
