//! One rank alone, which plays rank 0 of many. Its collectives take the time of a stated link, and bring its own values
//! in place of the others'. So a step has that rank's memory and kernels, and no meaningful result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{Device, Result, Tensor, bail};
use parking_lot::Mutex;

use super::{Call, Collective, Group, Operation, Pending};

/// From the ranks of a group, the bytes a second at which each of them sends.
type Rate = dyn Fn(&[usize]) -> f64 + Send + Sync;

/// All of the rank's collectives run one after another, as NCCL's do.
enum Queue {
    /// When the last one ends.
    Host(Mutex<Instant>),
    #[cfg(feature = "cuda")]
    Gpu(candle_zero_kernels::cuda::StandIn),
}

struct Rehearsal {
    members: Vec<usize>,
    rate: Arc<Rate>,
    queue: Arc<Queue>,
}

impl Group {
    /// What a rehearsed collective takes beyond the time of its bytes.
    #[doc(hidden)]
    pub const REHEARSED_LATENCY: Duration = Duration::from_micros(30);

    /// Rank 0 of `ranks`, whose peers are not there. `rate` gives the bytes a second at which some of them send.
    #[doc(hidden)]
    pub fn rehearsal(
        device: &Device,
        ranks: usize,
        rate: impl Fn(&[usize]) -> f64 + Send + Sync + 'static,
    ) -> Result<Self> {
        let queue = Arc::new(match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => Queue::Gpu(candle_zero_kernels::cuda::StandIn::new(device)?),
            _ => Queue::Host(Mutex::new(Instant::now())),
        });
        let own = Rehearsal { members: (0..ranks).collect(), rate: Arc::new(rate), queue };
        Ok(Self::connected(0, ranks, device, Arc::new(own)))
    }
}

impl Collective for Rehearsal {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn start(&self, call: Call, operation: Operation, input: &Tensor, output: &Tensor) -> Result<Pending> {
        if input.elem_count() != output.elem_count() && matches!(operation, Operation::AllToAll { .. }) {
            bail!("a rehearsal cannot know what other ranks would send of their tokens");
        }
        let sent = operation.elements_sent(input.elem_count(), 0, self.members.len()) * input.dtype().size_in_bytes();
        let time = Group::REHEARSED_LATENCY + Duration::from_secs_f64(sent as f64 / (self.rate)(&self.members));
        match &*self.queue {
            Queue::Host(free_at) => {
                let end = {
                    let mut free_at = free_at.lock();
                    *free_at = Instant::now().max(*free_at) + time;
                    *free_at
                };
                if operation != Operation::AllReduce {
                    let own = input.narrow(0, 0, input.elem_count().min(output.elem_count()))?.force_contiguous()?;
                    (0..output.elem_count())
                        .step_by(own.elem_count().max(1))
                        .try_for_each(|at| output.slice_set(&own, 0, at))?;
                }
                Ok(Pending(Box::new(move || {
                    std::thread::sleep(end - Instant::now());
                    Ok(())
                })))
            }
            #[cfg(feature = "cuda")]
            Queue::Gpu(stand_in) => {
                let running = stand_in.start(call.name(), input, output, time)?;
                Ok(Pending(Box::new(move || {
                    drop(running);
                    Ok(())
                })))
            }
        }
    }

    fn split(&self, _: Call, members: &[usize]) -> Result<Arc<dyn Collective>> {
        let members = members.iter().map(|&member| self.members[member]).collect();
        Ok(Arc::new(Self { members, rate: self.rate.clone(), queue: self.queue.clone() }))
    }

    fn is_rehearsal(&self) -> bool {
        true
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}
