//! Shared updates in small chunks, with the CPU in the GPU's place, against the same update in one piece.

use candle_zero_kernels::Distribution;

use super::gpu_share::GpuShare;
use super::state::Arrays;
use super::*;
use crate::collectives::Group;
use crate::layout::{Layout, Partition};
use crate::optimizer::{
    AdamW, AdamWBf16, Optimizer, Part, ShardState, Slot, StatePlan, TensorInfo, Update, WeightCopy, Window, Work,
};

const CPU: &Device = &Device::Cpu;
const CHUNK_LEN: usize = Records::ELEMENTS;
const CHUNKS: usize = 7;
/// Two tensors, which meet inside a chunk. The last chunk is short.
const LENS: [usize; 2] = [5 * CHUNK_LEN / 2, 4 * CHUNK_LEN];
const LEN: usize = LENS[0] + LENS[1];

fn random(dtype: DType, seed: u64) -> Result<Tensor> {
    let values = kernels::empty(LEN, DType::F32, CPU)?;
    kernels::fill_random(&values, Distribution::Normal { mean: 0.0, std: 1.0 }, seed, 0)?;
    values.to_dtype(dtype)
}

fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    with_bytes(tensor, |bytes| Ok(bytes.to_vec()))
}

/// One flat buffer, offloaded and as a twin in one piece.
struct Pair {
    offload: Offload,
    layout: Layout,
    shard: Arc<ShardState>,
    state: OffloadedState,
    weights: Arc<Array>,
    twin: Window,
}

impl Pair {
    /// Weights of u8 are FP8 records, and those of f32 are the master.
    fn new(optimizer: Arc<dyn Optimizer>, dtype: DType) -> Result<Self> {
        let updaters = Some(Updaters::new(CPU, CHUNK_LEN, true)?);
        let offload = Offload { chunk_len: CHUNK_LEN, updaters, ..Offload::new(&ZeroConfig::stage3(), CPU)? };
        let layout = Layout::new(LENS.map(|len| 0..len).into_iter().enumerate(), Partition { index: 0, count: 1 }, 1);
        let tensors = LENS.map(|len| TensorInfo { name: len.to_string(), shape: len.into(), is_table: false });
        let plan = Arc::new(StatePlan::new(&*optimizer, tensors)?);
        let master = random(DType::F32, 0)?;
        let state = OffloadedState::new(&offload, Placement::Host, &master, true, &plan.common)?;
        state.updated().wait()?;
        let (weights, copy) = match dtype {
            DType::F32 => (state.master.clone(), None),
            DType::U8 => {
                (offload.records(Placement::Host, LEN)?, Some(WeightCopy::for_array(dtype, &master, &layout, &[0; 2])?))
            }
            _ => (offload.array(Placement::Host, LEN, dtype, true)?, Some(master.to_dtype(dtype)?)),
        };
        let common = plan.common.iter().map(|slot| slot.zeros(LEN, CPU)).collect::<Result<_>>()?;
        let twin = Window { range: 0..LEN, gradient: master.copy()?, master, common, copy };
        let shard = Arc::new(ShardState::new(&optimizer, &plan, &layout, CPU, CPU)?);
        Ok(Self { offload, layout, shard, state, weights, twin })
    }

    fn work(&self, number: u64) -> Work {
        let update = |param| Update {
            number,
            learning_rate: 0.05,
            weight_decay: 0.1 * param as f64,
            momentum: None,
            ungrouped_factor: None,
            grad_scale: 0.5 / number as f64,
            compute_dtype: DType::BF16,
        };
        Work::new(&self.shard, &self.layout, None, |param| Some(update(param)))
    }

    /// Updates the twin, and returns the gradient.
    fn step_twin(&mut self, number: u64) -> Result<Tensor> {
        self.twin.gradient = random(DType::BF16, number)?;
        self.work(number).apply(&self.twin).map(|()| self.twin.gradient.clone())
    }

    /// The same step for the offloaded state, which no lane works on unasked.
    fn idle_update(&self, number: u64, gradient: &Tensor, deferred: usize) -> Result<Arc<SharedUpdate>> {
        let arrays = Arrays {
            master: self.state.master.clone(),
            gradient: self.offload.array(Placement::Host, LEN, gradient.dtype(), true)?,
            common: self.state.common.clone(),
            copy: self.twin.copy.as_ref().map(|_| self.weights.clone()),
        };
        self.offload.deposit(gradient, &arrays.gradient, false)?.wait("")?;
        Ok(Arc::new(SharedUpdate::new(self.work(number), arrays, deferred, &Arc::default())))
    }

    fn twin_weights(&self) -> &Tensor {
        self.twin.copy.as_ref().unwrap_or(&self.twin.master)
    }

    /// Starts a fetch, and returns the check of what it brings.
    fn fetch(&self, written: &Written) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let (values, expected) = (self.twin_weights().ones_like()?, bytes(self.twin_weights())?);
        let ticket = self.offload.fetch(&self.weights, written, &values)?;
        Ok(move || {
            ticket.wait("")?;
            assert!(bytes(&values)? == expected, "a fetch brought other weights");
            Ok(())
        })
    }

    /// The chunks whose master weights and moments are the twin's.
    fn new_chunks(&self) -> Result<usize> {
        let mut count = 0;
        for (index, range) in self.state.master.chunks() {
            let ours = [&self.state.master].into_iter().chain(&self.state.common);
            let pairs = ours.zip([&self.twin.master].into_iter().chain(&self.twin.common));
            let same = pairs
                .map(|(own, twin)| Ok(bytes(&own.read(index)?)? == bytes(&twin.narrow(0, range.start, range.len())?)?));
            count += usize::from(!same.collect::<Result<Vec<bool>>>()?.contains(&false));
        }
        Ok(count)
    }
}

/// The optimizers that share their update, each with every type of weights.
fn kinds() -> impl Iterator<Item = (Arc<dyn Optimizer>, DType)> {
    let optimizers: [Arc<dyn Optimizer>; 2] = [Arc::new(AdamW::default()), Arc::new(AdamWBf16::default())];
    optimizers.into_iter().flat_map(|own| [DType::BF16, DType::F32, DType::U8].map(|dtype| (own.clone(), dtype)))
}

fn every_kind() -> impl Iterator<Item = Result<Pair>> {
    kinds().map(|(optimizer, dtype)| Pair::new(optimizer, dtype))
}

#[test]
fn every_way_through_a_chunk_gives_the_same_bits() -> Result<()> {
    let share = GpuShare::new(CPU, CHUNK_LEN)?;
    for pair in every_kind() {
        let (mut pair, mut number) = (pair?, 0);
        for deferred in [0, 2, 5, CHUNKS] {
            for [is_awaited, with_gpu, catches_up] in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
                number += 1;
                let gradient = pair.step_twin(number)?;
                let update = pair.idle_update(number, &gradient, deferred)?;
                let written = Written::Shared(update.clone());
                let early = is_awaited.then(|| pair.fetch(&written)).transpose()?;
                if with_gpu {
                    update.start_on_gpu(&share);
                }
                update.start_on_host();
                early.map_or(Ok(()), |check| check())?;
                if catches_up {
                    update.catch_up();
                    assert_eq!(pair.new_chunks()?, CHUNKS);
                }
                pair.fetch(&written)?()?;
                written.wait()?;
                assert_eq!(pair.new_chunks()?, CHUNKS);
            }
        }
    }
    Ok(())
}

#[test]
fn the_forward_gets_new_weights_from_state_that_is_still_old() -> Result<()> {
    let (mut pair, share) = (Pair::new(Arc::new(AdamW::default()), DType::BF16)?, GpuShare::new(CPU, CHUNK_LEN)?);
    let gradient = pair.step_twin(1)?;
    let update = pair.idle_update(1, &gradient, 5)?;
    let check = pair.fetch(&Written::Shared(update.clone()))?;
    update.start_on_gpu(&share);
    update.start_on_host();
    check()?;
    assert_eq!(pair.new_chunks()?, CHUNKS - 5);
    Ok(())
}

/// The planner goes by the configuration.
#[test]
fn the_configuration_knows_which_updates_the_host_can_preview() -> Result<()> {
    for (optimizer, dtype) in kinds() {
        let mut config =
            ZeroConfig { offload_optimizer: Placement::Host, fp8: dtype == DType::U8, ..ZeroConfig::stage3() };
        (config.optimizer.algorithm, config.dtype) = (optimizer.clone(), if config.fp8 { DType::BF16 } else { dtype });
        let pair = Pair::new(optimizer.clone(), dtype)?;
        assert_eq!(config.previews_update(), pair.work(1).preview(&pair.twin)?, "{optimizer:?} in {dtype:?}");
    }
    Ok(())
}

/// The next gradient follows at once, and must not take the place of one that is still needed.
#[test]
fn steps_on_all_lanes_give_the_same_bits() -> Result<()> {
    for pair in every_kind() {
        let mut pair = pair?;
        for number in 1..=40 {
            let gradient = pair.step_twin(number)?;
            pair.state.add_gradient(&pair.offload, &gradient)?;
            pair.state.deferrable = Arc::new(Mutex::new(number as usize % (CHUNKS + 1)));
            pair.state.update(&pair.offload, pair.work(number), &pair.weights, &Group::single(CPU))?;
            pair.state.clear_gradient();
            if number % 3 == 0 {
                pair.offload.catch_up();
            }
            (0..1 + number % 2).try_for_each(|_| pair.fetch(pair.state.updated())?())?;
        }
        assert_eq!(bytes(&pair.state.copy_of(Content::Weights, 0..LEN)?)?, bytes(&pair.twin.master)?);
        assert_eq!(pair.new_chunks()?, CHUNKS);
    }
    Ok(())
}

#[derive(Debug)]
struct Broken {
    panics: bool,
}

impl Optimizer for Broken {
    fn name(&self) -> &str {
        "broken"
    }

    fn slots(&self, _: &TensorInfo) -> Vec<Slot> {
        Vec::new()
    }

    fn update(&self, _: &Update, _: &Part) -> Result<()> {
        assert!(!self.panics);
        candle_core::bail!("it broke")
    }
}

#[test]
fn a_lane_that_fails_leaves_no_one_waiting() -> Result<()> {
    for (panics, message) in [(false, "it broke"), (true, "panicked")] {
        let mut pair = Pair::new(Arc::new(Broken { panics }), DType::BF16)?;
        pair.state.add_gradient(&pair.offload, &random(DType::BF16, 1)?)?;
        pair.state.update(&pair.offload, pair.work(1), &pair.weights, &Group::single(CPU))?;
        pair.offload.catch_up();
        for outcome in [pair.fetch(pair.state.updated())?(), pair.state.updated().wait()] {
            assert!(outcome.is_err_and(|error| error.to_string().contains(message)));
        }
    }
    Ok(())
}
