//! Finds the first thing on which ranks disagree, before they train on it.

use std::collections::BTreeMap;
use std::convert::identity;
use std::fmt::Debug;

use candle_core::{DType, Device, Error, Result};

use crate::collectives::Group;
use crate::config::ZeroConfig;
use crate::error::EngineError;
use crate::offload::Content;
use crate::optimizer::OptimizerConfig;
use crate::parameters::Declared;
use crate::shards::Shards;
use crate::weights::Weights;

/// What a value is of, and the value as a message shows it.
type Fact = (String, String);

/// Every rank must call it.
pub(crate) fn of_settings(config: &ZeroConfig, group: &Group) -> Result<()> {
    let mut config = config.clone();
    // Hosts may keep the base in different folders.
    config.lora.iter_mut().for_each(|lora| lora.base_model = None);
    let mut facts = vec![fact("whether the engine trains", config.trains)];
    // The patterns name every field, so that a new setting cannot be forgotten.
    macro_rules! note {
        ($kind:ident { $($setting:ident),* ; $($other:ident),* } = $value:expr) => {
            let $kind { $($setting,)* $($other: _),* } = $value;
            facts.extend([$(fact(concat!("`", stringify!($setting), "`"), $setting)),*]);
        };
    }
    // The folder, the limit and who updates belong to a host, and the engine has agreed on the last.
    note!(ZeroConfig {
        stage, shard_group_size, dtype, fp8, prefetch, reduce_dtype, sequence_parallel, expert_parallel, tile_tokens, tile_rows,
        recompute_layers, keep_attention, offload_activations, recompute, offload_optimizer, offload_weights, offload_share,
        offload_first_layers, max_grad_norm,
        loss_scaling, schedule, seed, freeze, no_decay, allow_unused, lora; trains, optimizer, disk_folder, memory_limit,
        host_only_update, accumulate_by_layer
    } = &config);
    note!(OptimizerConfig { learning_rate, weight_decay, groups; algorithm } = &config.optimizer);
    // Sorted, since a user's optimizer may hold a hash map, which each rank prints in another order.
    let printed = format!("{:?}", config.optimizer.algorithm);
    let mut fields: Vec<&str> = printed.split(['{', '}', ',']).map(str::trim).filter(|part| !part.is_empty()).collect();
    fields.sort_unstable();
    facts.push(("the optimizer".to_owned(), fields.join(", ")));
    compare(&facts, group, identity)
}

/// Every rank must call it.
pub(crate) fn of_model(params: &[Declared], weights: &Weights, group: &Group) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    let mut facts = Vec::new();
    for (index, param) in params.iter().enumerate() {
        let name = &param.name;
        facts.push((format!("the model's tensor number {}", index + 1), name.clone()));
        facts.push(fact(format!("the shape of {name}"), param.shape.dims()));
        facts.push((format!("the unit of {name}"), param.unit_name().unwrap_or("the root unit").to_owned()));
        facts.push(fact(format!("whether {name} is trained"), param.trainable));
        facts.push(fact(format!("how {name} is kept"), param.format));
        let start =
            if weights.shape(name).is_some() { "stored values".to_owned() } else { format!("{:?}", param.init) };
        facts.push((format!("what {name} starts from"), start));
    }
    facts.push((format!("the model's tensor number {}", params.len() + 1), "none".to_owned()));
    facts.push(fact("the checksum of the files of weights", weights.fingerprint()));
    compare(&facts, group, identity)
}

/// Ranks that each hold a copy of the same weights never exchange them, so they would stay apart for ever if they
/// started so, as they do from a `VarMap` that each has filled at random. Every rank must call it.
pub(crate) fn of_replicas(params: &[Declared], shards: &Shards, group: &Group) -> Result<()> {
    const COMPARED: usize = 64;
    let flats = shards.flats.iter().filter(|flat| flat.has(Content::Weights));
    let flats = flats.filter_map(|flat| Some((flat, flat.replicas()?)));
    // A rank's groups of replicas differ in size, or in being those of experts.
    let mut groups = BTreeMap::<(usize, bool), (&Group, Vec<Fact>)>::new();
    for (flat, replicas) in flats {
        let (_, facts) =
            groups.entry((replicas.size(), flat.expert_layouts.is_some())).or_insert((replicas, Vec::new()));
        for piece in flat.layout.pieces(flat.layout.shard()) {
            let values = flat.read(Content::Weights, piece.in_range..piece.in_range + piece.len.min(COMPARED))?;
            let values = values.force_contiguous()?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            let checksum = crc32c::crc32c(bytemuck::cast_slice(&values));
            facts.push((format!("the values of {}", params[piece.param].name), format!("the checksum {checksum:08x}")));
        }
    }
    groups.into_values().try_for_each(|(replicas, facts)| {
        let stride = group.size() / replicas.size();
        compare(&facts, replicas, |replica| replica * stride + group.rank() % stride)
    })
}

fn fact(subject: impl Into<String>, value: impl Debug) -> Fact {
    (subject.into(), format!("{value:?}"))
}

/// Gives every rank the same error, for the first rank that differs from rank 0. `number` is a rank's in the run.
fn compare(facts: &[Fact], group: &Group, number: impl Fn(usize) -> usize) -> Result<()> {
    if group.is_rehearsal() {
        return Ok(());
    }
    let own = serde_json::to_vec(facts).map_err(Error::wrap)?;
    let mut digests = vec![0.0; 2 * group.size()];
    digests[2 * group.rank()..][..2].copy_from_slice(&[own.len() as f64, crc32c::crc32c(&own).into()]);
    let digests = group.sum(&digests)?;
    let Some(other) = digests.chunks(2).position(|digest| digest != &digests[..2]) else { return Ok(()) };

    let facts_of = |rank: usize| -> Result<Vec<Fact>> {
        let mut bytes = vec![0.0; digests[2 * rank] as usize];
        if rank == group.rank() {
            bytes = own.iter().copied().map(f64::from).collect();
        }
        let bytes: Vec<u8> = group.sum(&bytes)?.into_iter().map(|byte| byte as u8).collect();
        serde_json::from_slice(&bytes).map_err(Error::wrap)
    };
    let first_difference = facts_of(0)?.into_iter().zip(facts_of(other)?).find(|(first, second)| first != second);
    let (subject, values) = match first_difference {
        Some((first, second)) if first.0 == second.0 => (first.0, [first.1, second.1]),
        _ => ("what to do next".to_owned(), ["one call of an engine".to_owned(), "another".to_owned()]),
    };
    Err(EngineError::RanksDisagree { subject, ranks: [0, other].map(number), values }.into())
}
