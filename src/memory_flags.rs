//! The flags that trade speed for memory.

use std::path::PathBuf;

use candle_zero::{Placement, ZeroConfig};
use candle_zero_train::Links;
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::flags::count;

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    None,
    Cpu,
    Nvme,
}

impl From<Place> for Placement {
    fn from(place: Place) -> Self {
        match place {
            Place::None => Placement::Device,
            Place::Cpu => Placement::Host,
            Place::Nvme => Placement::Disk,
        }
    }
}

/// The flags' word for a placement.
pub fn place_name(place: Placement) -> &'static str {
    match place {
        Placement::Device => "none",
        Placement::Host => "cpu",
        _ => "nvme",
    }
}

/// Bytes, from a number with a unit.
fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
    let units = [
        ("mib", 2f64.powi(20)),
        ("gib", 2f64.powi(30)),
        ("tib", 2f64.powi(40)),
        ("mb", 1e6),
        ("gb", 1e9),
        ("tb", 1e12),
    ];
    let bytes = units.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name)).zip(number.trim().parse::<f64>().ok());
    let bytes = bytes.map(|((_, factor), number)| (number * factor) as u64).filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| "it must be a number with the unit MiB, GiB, TiB, MB, GB or TB, such as 24GiB".to_owned())
}

/// Gigabytes a second.
fn rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-3..=1e6).contains(rate));
    rate.ok_or_else(|| "it must be a number of gigabytes a second from 0.001 to 1000000, such as 25".to_owned())
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Memory")]
pub struct MemoryFlags {
    /// Pick the fastest stage, recompute, offload and micro-batch that fit, with the same global batch
    #[arg(long)]
    pub auto: bool,
    /// What a GPU rank may allocate, or on the CPU the process may take, such as 24GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// The host memory to plan for [default: the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub host_memory_limit: Option<u64>,
    /// For --auto: the gigabytes a second at which one rank sends within its host [default: 100]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    link_gbps: Option<f64>,
    /// For --auto: the same to other hosts, while all of its host's ranks send [default: 10, divided among those]
    #[arg(long, value_name = "GB/S", value_parser = rate)]
    host_link_gbps: Option<f64>,
    /// Where master weights, moments and gradient shards are kept [default: none]
    #[arg(long, value_name = "PLACE", ignore_case = true)]
    offload_optimizer: Option<Place>,
    /// Where the weights' shards are kept [default: none]
    #[arg(long, value_name = "PLACE", ignore_case = true)]
    offload_param: Option<Place>,
    /// The share of the model that is offloaded; its first layers stay [default: 1]
    #[arg(long, value_name = "SHARE")]
    offload_share: Option<f64>,
    /// An existing folder for offload to disk; nothing is left in it
    #[arg(long, value_name = "DIR")]
    nvme_path: Option<PathBuf>,

    /// Recompute: keep only each block's input, and run it again for its backward
    // Scripts written for transformers give switches a value.
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", hide_default_value = true)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), value_name = "BOOL", hide_possible_values = true)]
    pub gradient_checkpointing: bool,
    /// Recompute only the first N layers
    #[arg(long, value_name = "N", value_parser = count)]
    recompute_layers: Option<usize>,
    /// Recompute, but keep attention's output, so that attention runs once
    #[arg(long)]
    keep_attention: bool,
    /// Recompute, and keep the layers' inputs in this place until their backward [default: none, or cpu without a value]
    #[arg(long, value_name = "PLACE", ignore_case = true, num_args = 0..=1, default_missing_value = "cpu")]
    offload_activations: Option<Place>,
    /// Run the feed-forward network and the loss on N tokens at a time
    #[arg(long, value_name = "N", value_parser = count)]
    tile_tokens: Option<usize>,
    /// Gather, apply and reduce the embedding and the head N rows of the vocabulary at a time
    #[arg(long, value_name = "N", value_parser = count)]
    tile_rows: Option<usize>,
    /// All ranks share each micro-batch's tokens, and take their micro-batches in turn: the global batch stays
    #[arg(long)]
    partition_activations: bool,
    /// Groups of N ranks share each micro-batch's tokens, and count as one rank in the global batch
    #[arg(long, value_name = "N", value_parser = count)]
    sequence_parallel_size: Option<usize>,
}

impl MemoryFlags {
    /// The micro-batches of a step, from those that each rank would run on its own.
    pub fn accumulation(&self, own: usize, ranks: usize) -> usize {
        if self.partition_activations { own.saturating_mul(self.sharers(ranks).min(ranks)) } else { own }
    }

    pub fn links(&self, ranks: usize) -> Links {
        let usable = |flag: &str, gigabytes: f64| {
            if self.auto && ranks > 1 {
                return Some(gigabytes * 1e9);
            }
            tracing::warn!("--{flag} has no effect: it only guides --auto, on several ranks");
            None
        };
        let mut links = Links::default();
        links.within_host = self.link_gbps.and_then(|rate| usable("link-gbps", rate)).unwrap_or(links.within_host);
        links.between_hosts = self.host_link_gbps.and_then(|rate| usable("host-link-gbps", rate));
        links
    }

    fn sharers(&self, ranks: usize) -> usize {
        // On one rank the engine is to say why the setting has no effect.
        self.sequence_parallel_size.unwrap_or(if self.partition_activations { ranks.max(2) } else { 1 })
    }

    pub fn apply(&self, config: &mut ZeroConfig, ranks: usize, stage_given: bool) {
        let plain = config.clone();
        (config.recompute_layers, config.keep_attention) = (self.recompute_layers, self.keep_attention);
        config.offload_activations = self.offload_activations.map_or(Placement::Device, Into::into);
        (config.tile_tokens, config.sequence_parallel) = (self.tile_tokens, self.sharers(ranks));
        config.recompute = self.gradient_checkpointing;
        let saves_activations = *config != plain;
        config.tile_rows = self.tile_rows;
        config.offload_optimizer = self.offload_optimizer.map_or(config.offload_optimizer, Into::into);
        config.offload_weights = self.offload_param.map_or(config.offload_weights, Into::into);
        config.offload_share = self.offload_share.unwrap_or(config.offload_share);
        (config.disk_folder, config.memory_limit) = (self.nvme_path.clone(), self.memory_limit);
        if self.memory_limit.is_some() {
            crate::allocator::return_freed_memory();
        }
        let places_given =
            self.offload_optimizer.is_some() || self.offload_param.is_some() || self.offload_share.is_some();
        if self.auto && (places_given || stage_given || saves_activations) {
            tracing::warn!("--auto replaces the given stage, offload and settings for activations");
        }
    }

    pub fn note_idle_flags(&self, config: &ZeroConfig) {
        let places = [config.offload_optimizer, config.offload_weights];
        if !self.auto
            && self.nvme_path.is_some()
            && !places.contains(&Placement::Disk)
            && config.offload_activations != Placement::Disk
        {
            tracing::warn!("--nvme-path has no effect: nothing is offloaded to nvme");
        }
        if self.offload_share.is_some() && places == [Placement::Device; 2] {
            tracing::warn!("--offload-share has no effect: nothing is offloaded");
        }
    }
}
