//! The threads that work through a step's [`SharedUpdate`]s. Each goes on to the next without waiting for the others.

use std::sync::Arc;

use candle_core::{Device, Result};
use candle_zero_kernels as kernels;
use parking_lot::Mutex;

use super::gpu_share::GpuShare;
use super::shared_update::SharedUpdate;
use super::slack::Slack;
use super::state::Arrays;
use super::worker::Worker;
use super::{Array, LANES, Ticket};
use crate::optimizer::Work;

pub(super) struct Updaters {
    /// Each spreads a chunk over all cores. With two, none idles while a chunk's last task runs.
    on_host: Vec<Worker>,
    /// With two, the link carries one's chunk while the other's is updated.
    on_gpu: Option<(Arc<GpuShare>, Vec<Worker>)>,
    pub slack: Arc<Slack>,
    started: Mutex<Vec<Arc<SharedUpdate>>>,
}

/// Gives the job to each lane. Its failure goes to those who wait for the update.
fn on_each(lanes: &[Worker], update: &Arc<SharedUpdate>, job: impl Fn(&SharedUpdate) + Clone + Send + 'static) {
    for lane in lanes {
        let (update, job) = (update.clone(), job.clone());
        lane.queue(move || job(&update));
    }
}

impl Updaters {
    pub fn new(device: &Device, chunk_len: usize, with_gpu: bool) -> Result<Self> {
        let lanes = |name| (0..LANES / 2).map(|_| Worker::new(name, device)).collect::<Result<Vec<_>>>();
        let on_gpu = || Result::Ok((Arc::new(GpuShare::new(device, chunk_len)?), lanes("GPU updater")?));
        Ok(Self {
            on_host: lanes("host updater")?,
            on_gpu: with_gpu.then(on_gpu).transpose()?,
            slack: Arc::default(),
            started: Mutex::default(),
        })
    }

    pub fn has_gpu(&self) -> bool {
        self.on_gpu.is_some()
    }

    /// Writes zeros over new `arrays`. The system then gives them their pages beside the loading, and not in the first
    /// update, which would take three times as long and say nothing of the host's rate. The ticket also covers `loaded`.
    pub fn zero(&self, arrays: Vec<Arc<Array>>, loaded: Ticket<f64>) -> Ticket<f64> {
        self.on_host[0].run("zeroing the state", move || {
            for array in arrays {
                array.chunks().try_for_each(|(index, _)| kernels::fill(&array.blank(index)?, 0.0))?;
            }
            loaded.wait("loading")
        })
    }

    /// Starts what the forward needs of an update, after those that have been started.
    pub fn start(&self, work: Work, arrays: Arrays, deferred: usize) -> Arc<SharedUpdate> {
        let is_whole = work.is_whole();
        let update = Arc::new(SharedUpdate::new(work, arrays, deferred, &self.slack));
        on_each(&self.on_host, &update, SharedUpdate::start_on_host);
        if let Some((share, lanes)) = self.on_gpu.as_ref().filter(|_| is_whole) {
            let share = share.clone();
            on_each(lanes, &update, move |update| update.start_on_gpu(&share));
        }
        self.started.lock().push(update.clone());
        update
    }

    /// After a step's last start: has the host make up for what was deferred, in the order of the backward.
    pub fn catch_up(&self) {
        let slack = self.slack.clone();
        self.on_host[0].queue(move || slack.start());
        for update in self.started.lock().drain(..).rev() {
            on_each(&self.on_host, &update, SharedUpdate::catch_up);
        }
    }
}
