//! Where the starting weights come from.

mod bytes;
mod deepspeed;
mod derived;
mod nf4;
mod origin;
mod pickle;
mod pieces;
mod quantized;
mod safetensors;
mod saving;
mod unpickle;
mod unread;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use candle_core::pickle::PthTensors;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use candle_zero_kernels::{self as kernels, Distribution, Nf4};
pub(crate) use nf4::record_elements;
pub(crate) use origin::Origin;
pub(crate) use pieces::Pieces;
pub(crate) use saving::{Form, PART_BYTES};
pub use unread::Unread;
pub(crate) use writer::{Writer, encode_header};

/// Elements read at a time, which bounds the host memory that loading takes beyond the shard.
const CHUNK: usize = 1 << 22;

#[derive(Clone)]
enum Source {
    Safetensors {
        offset: u64,
        /// As the header has them: candle does not know every type.
        dtype: ::safetensors::Dtype,
        bytes: u64,
    },
    /// With the tensor's name in the archive.
    Pickle(Arc<PthTensors>, String),
    Memory(Tensor),
    Pieces(Arc<Pieces>),
    Merged(Arc<derived::Merge>),
    Quantized(Arc<quantized::Quantized>),
    Nf4(Arc<nf4::Records>),
}

#[derive(Clone)]
struct Stored {
    shape: Shape,
    dtype: DType,
    file: Arc<PathBuf>,
    /// Set if opening that file again would give these values.
    origin: Option<Arc<Origin>>,
    /// Of its bytes in that file, as they were when it was first asked for.
    checksum: Arc<OnceLock<u32>>,
    source: Source,
}

impl Stored {
    fn new(shape: Shape, dtype: DType, file: &Arc<PathBuf>, source: Source) -> Self {
        Self { shape, dtype, file: file.clone(), origin: None, checksum: Arc::default(), source }
    }

    /// Ready for [`values`](Self::values): a pickled tensor can only be read whole.
    fn opened(&self) -> Result<Self> {
        let source = match &self.source {
            Source::Pickle(archive, name) => match archive.get(name).map_err(|error| error.with_path(&*self.file))? {
                Some(whole) => Source::Memory(whole.flatten_all()?),
                None => bail!("{}: tensor {name} has disappeared", self.file.display()),
            },
            Source::Memory(whole) => Source::Memory(whole.flatten_all()?),
            Source::Merged(merge) => merge.opened()?,
            Source::Nf4(records) => Source::Nf4(Arc::new(records.opened()?)),
            in_file => in_file.clone(),
        };
        Ok(Self { source, ..self.clone() })
    }

    /// The elements in `range`, on the CPU.
    fn values(&self, range: Range<usize>) -> Result<Tensor> {
        match &self.source {
            Source::Safetensors { offset, .. } => {
                safetensors::read(self, *offset, range.start, range.len()).map_err(|error| error.with_path(&*self.file))
            }
            Source::Pickle(..) => self.opened()?.values(range),
            Source::Memory(whole) => {
                whole.narrow(0, range.start, range.len())?.force_contiguous()?.to_device(&Device::Cpu)
            }
            Source::Pieces(pieces) => pieces.read(range),
            Source::Merged(merge) => merge.values(range),
            Source::Quantized(parts) => parts.values(range),
            Source::Nf4(records) => records.values(range),
        }
    }
}

/// The values that a model starts from. Opening reads only names and shapes; each rank later reads only its shard.
#[derive(Clone)]
pub struct Weights {
    /// `None` draws every tensor at random.
    stored: Option<Arc<BTreeMap<String, Stored>>>,
    origin: String,
    /// A PEFT adapter's tensors, under the model's names. They hide those in `stored`.
    adapter: Option<Arc<BTreeMap<String, Stored>>>,
    /// The number of token ids before and after some were added.
    vocabulary: Option<(usize, usize)>,
    /// If these are a checkpoint's, the weights that its run started from.
    before_checkpoint: Option<Arc<Weights>>,
    /// Of the weights that these were made from, the tensors that the model does not read. They are saved with these.
    unread: Arc<BTreeMap<String, Stored>>,
    /// The tensors that are saved in f32, whatever type the others get.
    in_f32: Arc<BTreeSet<String>>,
    quantization: Option<Nf4>,
}

impl Default for Weights {
    /// [`Weights::random`].
    fn default() -> Self {
        Self::random()
    }
}

impl Weights {
    fn new(stored: Option<BTreeMap<String, Stored>>, origin: String) -> Self {
        let (stored, (unread, in_f32, quantization)) = (stored.map(Arc::new), Default::default());
        Self { stored, origin, adapter: None, vocabulary: None, before_checkpoint: None, unread, in_f32, quantization }
    }

    /// The tensors of `.safetensors` files, or of PyTorch's `.bin` files, whose pickled code is never run. Weights
    /// in MXFP4, or in FP8 with scales, are read as the bf16 that they stand for. Those in bitsandbytes'
    /// NF4 stay in it.
    pub fn open(files: &[impl AsRef<Path>]) -> Result<Self> {
        let mut stored = BTreeMap::<String, Stored>::new();
        for file in files {
            let file = Arc::new(file.as_ref().to_owned());
            let is_pickle = file.extension().is_some_and(|end| end == "bin" || end == "pt" || end == "pth");
            let index = if is_pickle { pickle::index(&file) } else { safetensors::index(&file) };
            let index = index.and_then(|index| Ok((index, Arc::new(Origin::of(&file)?))));
            let (index, origin) = index.map_err(|error| error.with_path(&*file))?;
            for (name, tensor) in index {
                if let Some(earlier) = stored.insert(name.clone(), Stored { origin: Some(origin.clone()), ..tensor }) {
                    bail!("tensor {name} is in both {} and {}", earlier.file.display(), file.display());
                }
            }
        }
        quantized::join(&mut stored);
        nf4::join(&mut stored)?;
        let origin = match files {
            [] => bail!("no weight files were given"),
            [file] => file.as_ref().display().to_string(),
            [first, rest @ ..] => format!("{} or the {} files after it", first.as_ref().display(), rest.len()),
        };
        Ok(Self::new(Some(stored), origin))
    }

    /// Tensors that are already in memory.
    pub fn from_tensors(tensors: HashMap<String, Tensor>) -> Self {
        let origin = "the given tensors";
        let file = Arc::new(PathBuf::from(origin));
        let stored = tensors.into_iter().map(|(name, tensor)| {
            let (shape, dtype) = (tensor.shape().clone(), tensor.dtype());
            (name, Stored::new(shape, dtype, &file, Source::Memory(tensor.detach())))
        });
        Self::new(Some(stored.collect()), origin.to_owned())
    }

    /// New values, drawn as the model's initialisation hints say. They depend on the seed and the tensor's name alone.
    pub fn random() -> Self {
        Self::new(None, "random weights".to_owned())
    }

    /// The shape of the stored tensor `name`, if there is one.
    pub fn shape(&self, name: &str) -> Option<&Shape> {
        self.stored(name).map(|stored| &stored.shape)
    }

    /// The stored tensor `name`, in f32 on the CPU.
    #[doc(hidden)]
    pub fn whole(&self, name: &str) -> Result<Tensor> {
        let Some(stored) = self.stored(name) else { bail!("tensor {name} is not in {}", self.origin) };
        stored.opened()?.values(0..stored.shape.elem_count())?.to_dtype(DType::F32)?.reshape(&stored.shape)
    }

    /// Tells other weights from these, wherever their files lie. It covers 4 MiB of each file, spread evenly, and is
    /// `None` if there are no files.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> Option<u32> {
        let origins = self.stored.iter().flat_map(|stored| stored.values()).filter_map(|tensor| tensor.origin.as_ref());
        origins.map(|origin| origin.fingerprint).reduce(|all, next| crc32c::crc32c_append(all, &next.to_le_bytes()))
    }

    /// The files that these weights are read from.
    #[doc(hidden)]
    pub fn files(&self) -> BTreeSet<&Path> {
        let all = [&self.stored, &self.adapter].into_iter().flatten().flat_map(|tensors| tensors.values());
        all.filter(|tensor| !matches!(tensor.source, Source::Memory(_))).map(|tensor| tensor.file.as_path()).collect()
    }

    /// The file that has the tensor `name` with this shape.
    pub(crate) fn origin_of(&self, name: &str, shape: &Shape) -> Option<&Arc<Origin>> {
        self.stored(name).filter(|stored| stored.shape == *shape)?.origin.as_ref()
    }

    /// The weights of the checkpoint in `folder`: each tensor from its pieces or, if it has none, from `self`.
    pub(crate) fn overlaid(
        &self,
        tensors: impl Iterator<Item = (String, Shape, Option<Arc<Pieces>>)>,
        folder: &Path,
    ) -> Self {
        let folder = Arc::new(folder.to_owned());
        let stored = tensors.filter_map(|(name, shape, pieces)| {
            let saved = pieces.map(|pieces| pieces.into_stored(shape, &folder));
            saved.or_else(|| self.stored(&name).cloned()).map(|stored| (name, stored))
        });
        let before_checkpoint = Some(Arc::new(self.clone()));
        Self { before_checkpoint, ..Self::new(Some(stored.collect()), folder.display().to_string()) }
    }

    #[doc(hidden)]
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.iter().flat_map(|stored| stored.keys()).map(String::as_str)
    }

    pub(crate) fn origin(&self) -> &str {
        &self.origin
    }

    fn stored(&self, name: &str) -> Option<&Stored> {
        [&self.adapter, &self.stored].into_iter().find_map(|tensors| tensors.as_ref()?.get(name))
    }

    /// Whether two stored tensors begin alike, as a tied tensor that was saved under both its names does.
    pub(crate) fn look_tied(&self, first: &str, second: &str) -> Result<bool> {
        const COMPARED: usize = 1 << 16;
        let mut both =
            [&self.adapter, &self.stored].into_iter().flatten().filter_map(|all| all.get(first).zip(all.get(second)));
        let Some((first, second)) = both.next().filter(|(a, b)| a.shape == b.shape && is_trainable(a.dtype)) else {
            return Ok(false);
        };
        let beginning = |stored: &Stored| {
            stored.opened()?.values(0..stored.shape.elem_count().min(COMPARED))?.to_dtype(DType::F32)?.to_vec1::<f32>()
        };
        Ok(is_trainable(second.dtype) && beginning(first)? == beginning(second)?)
    }

    /// Fails unless the tensor `name` can be had with this shape.
    pub(crate) fn check(&self, name: &str, shape: &Shape) -> Result<()> {
        let Some(stored) = self.stored(name) else {
            if self.stored.is_none() {
                return Ok(());
            }
            bail!("tensor {name} is not in {}: check that the weights belong to this model", self.origin)
        };
        let file = stored.file.display();
        if stored.shape != *shape && !self.has_added_tokens(name, shape) {
            let (found, wanted) = (stored.shape.dims(), shape.dims());
            if matches!(stored.source, Source::Nf4(_)) && found.iter().rev().eq(wanted) {
                bail!(
                    "{file}: bitsandbytes has transposed tensor {name}: use the unquantized model with --quantize nf4"
                );
            }
            bail!("{file}: tensor {name} has shape {found:?}, but the model's configuration asks for {wanted:?}");
        }
        if !is_trainable(stored.dtype) {
            bail!(
                "{file}: tensor {name} is {}, which cannot be trained: use unquantized weights",
                stored.dtype.as_str()
            );
        }
        Ok(())
    }

    /// Gives `sink` the stored tensor `name` on the CPU, `len` elements at a time, each with the index of its first.
    pub(crate) fn for_chunks(
        &self,
        name: &str,
        len: usize,
        mut sink: impl FnMut(usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        let Some(stored) = self.stored(name).map(Stored::opened).transpose()? else { return Ok(()) };
        let end = stored.shape.elem_count();
        (0..end).step_by(len).try_for_each(|first| sink(first, stored.values(first..end.min(first + len))?))
    }

    /// Fills the f32 view `out` with a tensor's elements from `first` on.
    pub(crate) fn read(&self, tensor: &Wanted, first: usize, out: &Tensor) -> Result<()> {
        let Some(stored) = self.stored(tensor.name) else { return draw(tensor, first, out) };
        let (stored, end) = (stored.opened()?, first + out.elem_count());
        let kept_end = end.min(stored.shape.elem_count());
        let kept = (first..kept_end).step_by(CHUNK).map(|start| start..kept_end.min(start + CHUNK));
        for range in kept.chain((kept_end < end).then(|| kept_end.max(first)..end)) {
            let (start, len) = (range.start - first, range.len());
            let values =
                if range.start < kept_end { stored.values(range) } else { derived::added_rows(&stored, range) }?;
            // A GPU widens 16 bits itself, which halves the upload.
            let widened_there = matches!(values.dtype(), DType::BF16 | DType::F16) && out.device().is_cuda();
            let values = if widened_there { values } else { values.to_dtype(DType::F32)? }.to_device(out.device())?;
            kernels::copy(&values, &out.narrow(0, start, len)?)?;
        }
        Ok(())
    }
}

/// A tensor that a model asked for.
pub(crate) struct Wanted<'a> {
    pub name: &'a str,
    pub shape: &'a Shape,
    pub init: Init,
    pub seed: u64,
}

fn draw(tensor: &Wanted, first: usize, out: &Tensor) -> Result<()> {
    let normal = |mean: f64, std: f64| Distribution::Normal { mean: mean as f32, std: std as f32 };
    let uniform = |low: f64, high: f64| Distribution::Uniform { low: low as f32, high: high as f32 };
    let distribution = match tensor.init {
        Init::Const(value) => return kernels::fill(out, value as f32),
        Init::Randn { mean, stdev } => normal(mean, stdev),
        Init::Uniform { lo, up } => uniform(lo, up),
        Init::Kaiming { dist, fan, non_linearity } => {
            let std = non_linearity.gain() / (fan.for_shape(tensor.shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => normal(0.0, std),
                NormalOrUniform::Uniform => uniform(-std * 3f64.sqrt(), std * 3f64.sqrt()),
            }
        }
    };
    kernels::fill_random(out, distribution, key_of(tensor.seed, tensor.name), first)
}

/// Keys what is drawn for the tensor or layer `name`.
pub(crate) fn key_of(seed: u64, name: &str) -> u64 {
    name.bytes().fold(seed, |key, byte| kernels::mix(key, byte.into()))
}

fn is_trainable(dtype: DType) -> bool {
    matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16)
}
