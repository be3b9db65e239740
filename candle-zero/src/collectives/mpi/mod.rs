//! Collectives between CPU processes.
//!
//! MPI moves data only while it is being called, so one thread makes all of its calls. That thread takes the
//! collectives of all groups in the order in which they were started, and they run beside the rank's own work.

mod post;
mod worker;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use candle_core::{Device, Error, Result, Tensor};
use worker::{Job, Task};

use super::monitor::{END, Monitor};
use super::{Call, Collective, Group, Launcher, Operation, Pending, Watchdog, digest};

/// MPI's own start takes seconds on a large job, however short the timeout.
const LONGEST_START: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
/// How long a failed rank stays, so that its cause gets out.
const FAREWELL: Duration = Duration::from_millis(300);

/// What all of a rank's groups share.
struct Shared {
    jobs: mpsc::Sender<Job>,
    monitor: Arc<Monitor>,
    communicators: AtomicUsize,
}

impl Shared {
    fn submit(&self, communicator: usize, call: Call, task: Task) -> Result<Pending> {
        let (watchdog, (done, wait)) = (self.monitor.watchdog.clone(), mpsc::channel());
        watchdog.check()?;
        let job = Job { communicator, label: call.label.clone(), task, done };
        self.monitor.begin(call);
        _ = self.jobs.send(job);
        Ok(Pending(Box::new(move || {
            loop {
                match wait.recv_timeout(POLL) {
                    Ok(()) => return Ok(()),
                    Err(mpsc::RecvTimeoutError::Timeout) => watchdog.check()?,
                    Err(mpsc::RecvTimeoutError::Disconnected) => return Err(watchdog.fail("MPI's thread has ended")),
                }
            }
        })))
    }
}

impl Drop for Shared {
    /// `MPI_Finalize` waits for all ranks with no timeout, so they first meet as for any collective. After a failure it
    /// is not called, which tells the launcher to end the job.
    fn drop(&mut self) {
        let call = Call { group: digest(END), label: END.to_owned(), ..Call::default() };
        if self.submit(0, call, Task::End).and_then(Pending::wait).is_err() {
            std::thread::sleep(FAREWELL);
        }
    }
}

struct Mpi {
    shared: Arc<Shared>,
    communicator: usize,
}

pub(super) fn connect(launcher: &Launcher, watchdog: &Watchdog) -> Result<Group> {
    let (rank, size) = (launcher.rank, launcher.size);
    let ((jobs, queue), (report, started), for_worker) = (mpsc::channel(), mpsc::channel(), watchdog.clone());
    std::thread::Builder::new().name("MPI".to_owned()).spawn(move || {
        match worker::Worker::start(rank, size, &for_worker) {
            Ok(worker) => {
                _ = report.send(Ok(worker.monitor()));
                worker.run(&queue);
            }
            Err(error) => _ = report.send(Err(error)),
        }
    })?;
    let limit = watchdog.timeout().max(LONGEST_START);
    let overdue =
        |_| watchdog.fail(format!("rank {rank} waited {limit:?} (--ddp-timeout) for MPI to start on all ranks"));
    let monitor = started.recv_timeout(limit).map_err(overdue)?.map_err(|error: Error| watchdog.fail(error))?;
    let shared = Arc::new(Shared { jobs, monitor, communicators: AtomicUsize::new(1) });
    Ok(Group::connected(rank, size, &Device::Cpu, Arc::new(Mpi { shared, communicator: 0 })))
}

impl Collective for Mpi {
    fn start(&self, call: Call, operation: Operation, input: &Tensor, output: &Tensor) -> Result<Pending> {
        self.shared.submit(self.communicator, call, Task::Exchange(operation, input.clone(), output.clone()))
    }

    fn split(&self, call: Call, members: &[usize]) -> Result<Arc<dyn Collective>> {
        self.shared.submit(self.communicator, call, Task::Split(members.to_vec()))?.wait()?;
        let communicator = self.shared.communicators.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Self { shared: self.shared.clone(), communicator }))
    }

    fn check(&self) -> Result<()> {
        self.shared.monitor.watchdog.check()
    }
}
