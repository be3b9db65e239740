//! `candle-zero push`, and the same at the end of `train`.

use std::path::{Path, PathBuf};

use candle_core::Result;
use candle_zero_train::Upload;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use crate::console::print_result;
use crate::failure::Failure;

#[derive(Args)]
#[command(next_help_heading = "The Hub")]
pub struct Destination {
    /// The repository to upload to: NAME or OWNER/NAME [default: the folder's name]
    #[arg(long, value_name = "ID")]
    pub hub_model_id: Option<String>,
    /// With false, a new repository is public, and a public one may be written to [default: true]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub hub_private_repo: Option<bool>,
}

impl Destination {
    pub fn open(&self, folder: &Path) -> Result<Upload> {
        Upload::new(folder, self.hub_model_id.as_deref(), self.hub_private_repo.unwrap_or(true))
    }
}

#[derive(Args)]
pub struct Flags {
    /// The output of train or export; only its model or adapter, tokenizer and README.md are uploaded
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    to: Destination,
}

pub fn run(flags: &Flags) -> std::result::Result<(), Failure> {
    let upload = Upload::files(&flags.folder).and_then(|_| flags.to.open(&flags.folder)).map_err(Failure::BadInput)?;
    send(&upload).map_err(Failure::WhileRunning)
}

pub fn send(upload: &Upload) -> Result<()> {
    let access = if upload.run()? { "private" } else { "public" };
    print_result(format_args!("uploaded to {}, which is {access}", upload.id()))
}
