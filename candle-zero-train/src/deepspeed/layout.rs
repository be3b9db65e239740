//! The stage, offload, activations and batch sizes.

use candle_zero::{Placement, Stage};

use super::file::{File, Outcome};
use crate::TrainConfig;

const STAGE: &str = "zero_optimization.stage";
const PARTITION: &str = "activation_checkpointing.partition_activations";
const SHARERS: &str = "sequence_parallel_size";
const TOTAL: &str = "train_batch_size";
const MICRO: &str = "train_micro_batch_size_per_gpu";
const ACCUMULATION: &str = "gradient_accumulation_steps";

const ONE_RANK: Outcome = Outcome::NoEffect("one rank has nothing to share with (--ranks)");
const IN_HOST_MEMORY: Outcome = Outcome::NoEffect("a CPU rank has everything in host memory already");

pub(super) fn apply(file: &mut File, config: &mut TrainConfig) -> Result<(), String> {
    stage(file, config);
    offload(file, config);
    recompute(file, config);
    batch(file, config)
}

fn stage(file: &mut File, config: &mut TrainConfig) {
    let stage = file.number_or(STAGE, f64::from(config.zero.stage as u8), 0.0) as usize;
    if file.winner(STAGE).is_none() {
        config.zero.stage = Stage::ALL[stage];
        if config.ranks == 1 && stage > 0 {
            file.note(STAGE, ONE_RANK);
        }
    }
    if let Some(size) = file.whole("zero_optimization.mics_shard_size").filter(|&size| size > 0) {
        config.zero.shard_group_size = Some(size as usize);
        file.set("shard_group_size", size);
    }
}

fn offload(file: &mut File, config: &mut TrainConfig) {
    let zero = &mut config.zero;
    let blocks = [
        ("zero_optimization.offload_param", &mut zero.offload_weights, zero.stage == Stage::Weights),
        ("zero_optimization.offload_optimizer", &mut zero.offload_optimizer, true),
    ];
    for (block, place, is_possible) in blocks {
        let key = format!("{block}.device");
        match file.text(&key).filter(|_| file.winner(&key).is_none()).as_deref() {
            None => {}
            Some("none") => *place = Placement::Device,
            Some(_) if !is_possible => file.note(&key, Outcome::NoEffect("weights are offloaded only at stage 3")),
            Some("cpu") if !config.on_gpu => file.note(&key, IN_HOST_MEMORY),
            Some("cpu") => *place = Placement::Host,
            Some(_) => *place = Placement::Disk,
        }
        let key = format!("{block}.nvme_path");
        if *place == Placement::Disk
            && let Some(folder) = file.text(&key)
        {
            if file.settings.get("nvme_path").is_some_and(|other| *other != folder) {
                let other = "zero_optimization.offload_param.nvme_path";
                file.note(other, Outcome::NoEffect("all that is offloaded goes to the optimizer's folder"));
            }
            zero.disk_folder = Some(folder.clone().into());
            file.set("nvme_path", folder);
        }
    }
    if zero.offload_optimizer != Placement::Device {
        zero.offload_share = file.number("zero_optimization.offload_optimizer.ratio").unwrap_or(zero.offload_share);
    }
    file.note_rest("zero_optimization", Outcome::NoEffect("nothing is offloaded there"));
}

/// DeepSpeed reads this block only if the model's code turns recompute on. Whoever wrote it wanted recompute.
fn recompute(file: &mut File, config: &mut TrainConfig) {
    const BLOCK: &str = "activation_checkpointing";
    const OFFLOAD: &str = "activation_checkpointing.cpu_checkpointing";
    if !file.has_block(BLOCK) {
        return;
    }
    match ["gradient_checkpointing", "auto"].into_iter().find(|flag| file.flag(flag).is_some()) {
        Some(flag) if !config.zero.recompute => return file.note_rest(BLOCK, Outcome::Overridden(flag)),
        Some(_) => {}
        None => {
            tracing::warn!("the `{BLOCK}` block turns recompute on, which in DeepSpeed it does not");
            config.zero.recompute = true;
        }
    }
    file.note(BLOCK, Outcome::Applied(""));
    match file.switch(OFFLOAD) {
        Some(true) if config.on_gpu => config.zero.offload_activations = Placement::Host,
        Some(true) => file.note(OFFLOAD, IN_HOST_MEMORY),
        _ => {}
    }
}

fn batch(file: &mut File, config: &mut TrainConfig) -> Result<(), String> {
    let ranks = config.ranks.max(1);
    let by_flag = file.flag("partition_activations").is_some();
    let by_file = config.zero.recompute && file.switch(PARTITION) == Some(true) && !by_flag;
    if by_flag {
        // What the flag did to it is done again below.
        config.accumulation /= config.zero.sequence_parallel.clamp(1, ranks);
    }
    let size = file.whole(SHARERS).map(|size| size as usize);
    if file.flag("auto").is_some() {
        // It still decides the global batch, which the planner keeps.
        file.note(SHARERS, Outcome::Overridden("auto"));
    }
    config.zero.sequence_parallel = size.or(by_file.then_some(ranks)).unwrap_or(config.zero.sequence_parallel);
    if by_file {
        file.set("partition_activations", true);
        if ranks == 1 {
            file.note(PARTITION, ONE_RANK);
        }
    }
    let sharers = config.zero.sequence_parallel.clamp(1, ranks);
    // Under partitioning, ranks that share a micro-batch take theirs in turn, so each of them still counts.
    let turns = if by_flag || by_file { sharers } else { 1 };
    let readers = (ranks / sharers * turns) as u64;

    let [total, micro, accumulation] = [TOTAL, MICRO, ACCUMULATION].map(|key| file.whole(key));
    let solved = total.map(|total| divide(total, micro, accumulation, readers));
    let (micro, accumulation) = match (solved, file.winner(MICRO).or(file.winner(ACCUMULATION))) {
        (Some(Ok(pair)), _) => pair,
        (Some(Err(fault)), None) => return Err(fault),
        (_, flag) => {
            flag.into_iter().for_each(|flag| file.note(TOTAL, Outcome::Overridden(flag)));
            (micro.unwrap_or(config.batch_size as u64), accumulation.unwrap_or(config.accumulation as u64))
        }
    };
    (config.batch_size, config.accumulation) = (micro as usize, (accumulation as usize).saturating_mul(turns));
    Ok(())
}

/// The micro-batch and the accumulation that make `total` rows on `ranks` ranks.
fn divide(total: u64, micro: Option<u64>, accumulation: Option<u64>, ranks: u64) -> Result<(u64, u64), String> {
    let rest = |known: u64| total / ranks / known.max(1);
    let pair = match (micro, accumulation) {
        (Some(micro), accumulation) => (micro, accumulation.unwrap_or(rest(micro))),
        (None, accumulation) => (rest(accumulation.unwrap_or(1)), accumulation.unwrap_or(1)),
    };
    if pair.0.saturating_mul(pair.1).saturating_mul(ranks) == total {
        return Ok(pair);
    }
    let [micro, accumulation] =
        [micro, accumulation].map(|count| count.map_or("any".to_owned(), |count| count.to_string()));
    Err(format!(
        "`{TOTAL}` ({total}) is not `{MICRO}` ({micro}) times `{ACCUMULATION}` ({accumulation}) times {ranks} rank(s): \
         change one of them, or --ranks"
    ))
}
