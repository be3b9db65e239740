//! A thread that runs jobs in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use candle_core::{Device, Error, Result};
use candle_zero_kernels::profile::{self, Kind};

struct Outcome<T> {
    value: std::result::Result<T, String>,
    name: &'static str,
    ran: std::ops::Range<Instant>,
    /// Set by the first profile that draws the job.
    drawn: OnceLock<()>,
}

/// A job's result, for any number of threads to wait for.
#[derive(Clone)]
pub(crate) struct Ticket<T>(Arc<OnceLock<Outcome<T>>>);

impl<T: Clone> Ticket<T> {
    pub fn done(value: T) -> Self {
        let now = Instant::now();
        Self(Arc::new(OnceLock::from(Outcome { value: Ok(value), name: "", ran: now..now, drawn: ().into() })))
    }

    /// `purpose` names the wait in a profile.
    pub fn wait(&self, purpose: &str) -> Result<T> {
        let _span = profile::span(Kind::Wait, purpose);
        let outcome = self.0.wait();
        if profile::is_recording() && outcome.drawn.set(()).is_ok() {
            profile::add_from_host(Kind::Copy, outcome.name, outcome.ran.clone());
        }
        outcome.value.clone().map_err(Error::Msg)
    }
}

pub(super) struct Worker {
    jobs: Option<mpsc::Sender<Box<dyn FnOnce() + Send>>>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn new(name: &str, device: &Device) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let device = device.clone();
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            // Binds a GPU's context to this thread, which frees tensors. A failure shows in the first job.
            _ = device.synchronize();
            queue.into_iter().for_each(|job| job())
        })?;
        Ok(Self { jobs: Some(jobs), thread: Some(thread) })
    }

    pub fn run<T: Send + Sync + 'static>(
        &self,
        name: &'static str,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Ticket<T> {
        let slot = Arc::new(OnceLock::new());
        let ticket = Ticket(slot.clone());
        let finish = move || {
            let started = Instant::now();
            // The job's tensors are dropped before anyone sees that it is done.
            let value = match catch_unwind(AssertUnwindSafe(job)) {
                Ok(result) => result.map_err(|error| error.to_string()),
                Err(_) => Err(format!("an offload job ({name}) panicked")),
            };
            _ = slot.set(Outcome { value, name, ran: started..Instant::now(), drawn: OnceLock::new() });
        };
        // The thread takes jobs until `drop`, whatever they do.
        _ = self.jobs.as_ref().map(|jobs| jobs.send(Box::new(finish)));
        ticket
    }

    /// For a job that no one waits for.
    pub fn queue(&self, job: impl FnOnce() + Send + 'static) {
        self.run("in the background", || {
            job();
            Ok(())
        });
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.jobs = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}
