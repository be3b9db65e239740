//! What the commands that only run a model have in common.

use std::path::PathBuf;

use candle_core::Result;
use candle_zero_train::{Inference, TrainConfig};
use clap::Args;

use crate::failure::Failure;
use crate::flags::values::count;
use crate::flags::{Compute, DeviceKind, Given, note_idle_settings};
use crate::launch::Launch;

#[derive(Args)]
pub struct ModelFlags {
    /// A folder or a Hub id, of a model or of an adapter
    #[arg(long, alias = "model-name-or-path", value_name = "DIR_OR_HUB_ID")]
    model: String,
    #[command(flatten)]
    compute: Compute,
}

impl ModelFlags {
    pub fn launch(&self, ranks: Option<usize>) -> Result<Launch> {
        Launch::new(self.compute.device, ranks)
    }

    /// With the settings that were given.
    pub fn config(&self, launch: Launch, given: &Given) -> TrainConfig {
        let mut config = Inference::config(&self.model);
        given.apply(&mut config);
        (config.ranks, config.on_gpu) = (launch.ranks, launch.device == DeviceKind::Cuda);
        (config.zero.dtype, config.model_options.implementation) =
            (self.compute.dtype(launch.device), self.compute.implementation);
        note_idle_settings(&config, given);
        config
    }
}

/// Those of a command that shares a dataset's rows out among ranks.
#[derive(Args)]
pub struct RowFlags {
    /// Files, folders or datasets of the Hub, as train takes them; of several splits, that for validation or testing
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// Rows in one forward pass of one rank
    #[arg(long, value_name = "ROWS", default_value_t = 8, value_parser = count)]
    pub per_device_eval_batch_size: usize,
    /// Threads on the CPU, or processes on CUDA [default: the launcher's, else every visible GPU, else 1]
    #[arg(long, value_parser = count)]
    ranks: Option<usize>,
    /// Give up when a rank has waited this long for the others
    #[arg(long, value_name = "SECONDS", value_parser = count)]
    ddp_timeout: Option<usize>,
    #[command(flatten)]
    model: ModelFlags,
}

impl RowFlags {
    pub fn open(&self, given: &Given) -> std::result::Result<(Launch, Inference), Failure> {
        let launch = self.model.launch(self.ranks).map_err(Failure::BadInput)?.with_timeout(self.ddp_timeout);
        launch.meet().map_err(Failure::WhileRunning)?;
        let mut config = self.model.config(launch, given);
        config.data = self.data.clone();
        let opened = launch.check_readable(&config.data).and_then(|()| Inference::open(config));
        Ok((launch, opened.map_err(Failure::BadInput)?))
    }
}
