//! Weights in NF4: those that bitsandbytes stored, and those that are quantized as they are read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_zero_kernels::{self as kernels, Nf4};

use super::bytes::{Bytes, OpenFiles};
use super::{Source, Stored, Wanted, Weights};

const STATE: &str = ".quant_state.bitsandbytes__";
const MAX_STATE_BYTES: usize = 4096;

/// A tensor whose values are those of NF4 records: one for a matrix, and one for each of a stack of them.
pub(super) struct Records {
    format: Nf4,
    /// Of each record.
    elements: usize,
    from: From,
}

enum From {
    /// In a record's order.
    Parts(Vec<Stored>),
    Plain(Stored),
    Memory(Tensor),
}

#[derive(serde::Deserialize)]
struct State {
    quant_type: String,
    blocksize: usize,
    shape: (usize, usize),
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// The values in each record of a tensor.
pub(crate) fn record_elements(shape: &Shape) -> usize {
    shape.dims().iter().rev().take(2).product()
}

fn bytes_of(stored: &Stored) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Bytes::of(stored, &mut OpenFiles::new())?.copy_to(&mut bytes)?;
    Ok(bytes)
}

/// Replaces the tensors that bitsandbytes stores for a matrix by that matrix.
pub(super) fn join(all: &mut BTreeMap<String, Stored>) -> Result<()> {
    let states = all.keys().filter_map(|state| Some((state.split_once(STATE)?.0.to_owned(), state.clone())));
    for (name, state) in states.collect::<Vec<_>>() {
        let file = all[&state].file.clone();
        let joined =
            join_one(all, &name, &state).map_err(|error| error.context(format!("tensor {name}")).with_path(&*file))?;
        all.insert(name, joined);
    }
    Ok(())
}

fn join_one(all: &mut BTreeMap<String, Stored>, name: &str, state: &str) -> Result<Stored> {
    let mut take = |own: &str| all.remove(own).ok_or_else(|| Error::Msg(format!("the weights lack {own}")));
    let state = take(state)?;
    if state.shape.elem_count() > MAX_STATE_BYTES {
        bail!("its quant_state has more than {MAX_STATE_BYTES} bytes");
    }
    let State { quant_type, blocksize, shape, nested_blocksize, nested_offset } =
        serde_json::from_slice(&bytes_of(&state)?).map_err(Error::wrap)?;
    if quant_type != "nf4" || blocksize != Nf4::BLOCK || nested_blocksize.is_some_and(|size| size != Nf4::GROUP) {
        bail!("only the quant_type nf4 is read, with a blocksize of {} and a nested one of {}", Nf4::BLOCK, Nf4::GROUP);
    }
    let (codes, mut part) = (take(name)?, |end: &str| take(&format!("{name}.{end}")));
    let levels = part("quant_map")?.opened()?;
    if levels.shape.dims() != [16] || levels.values(0..16)?.to_dtype(DType::F32)?.to_vec1::<f32>()? != Nf4::LEVELS {
        bail!("its quant_map does not have NF4's levels");
    }
    let mut parts = vec![codes.clone(), part("absmax")?];
    if let Some(offset) = nested_offset {
        let offset =
            Stored::new(1.into(), DType::F32, &codes.file, Source::Memory(Tensor::new(&[offset], &Device::Cpu)?));
        parts.extend([part("nested_absmax")?, offset, part("nested_quant_map")?]);
    }
    let (format, elements) = (Nf4 { double_quant: nested_offset.is_some() }, shape.0.saturating_mul(shape.1));
    let lens = parts.iter().map(|part| part.shape.elem_count() * part.dtype.size_in_bytes());
    if elements == 0 || !lens.eq(format.parts(elements)) {
        bail!("its codes and scales are not those of a matrix of {shape:?}");
    }
    let source = Source::Nf4(Arc::new(Records { format, elements, from: From::Parts(parts) }));
    Ok(Stored { origin: codes.origin, ..Stored::new(shape.into(), DType::F32, &codes.file, source) })
}

impl Records {
    /// What its checksum covers.
    pub fn parts(&self) -> &[Stored] {
        match &self.from {
            From::Parts(parts) => parts,
            From::Plain(plain) => std::slice::from_ref(plain),
            From::Memory(_) => &[],
        }
    }

    /// On the CPU.
    fn bytes(&self) -> Result<Tensor> {
        match &self.from {
            From::Parts(parts) => {
                let bytes = parts.iter().map(bytes_of).collect::<Result<Vec<_>>>()?;
                let record = self.format.join(self.elements, &Vec::from_iter(bytes.iter().map(Vec::as_slice)));
                record.map_err(|error| error.with_path(&*parts[0].file))
            }
            From::Plain(plain) => {
                let (plain, len) = (plain.opened()?, self.elements);
                let record = |first| self.format.quantize(&plain.values(first..first + len)?.to_dtype(DType::F32)?);
                Tensor::cat(&(0..plain.shape.elem_count()).step_by(len).map(record).collect::<Result<Vec<_>>>()?, 0)
            }
            From::Memory(bytes) => Ok(bytes.clone()),
        }
    }

    pub fn opened(&self) -> Result<Self> {
        Ok(Self { from: From::Memory(self.bytes()?), ..*self })
    }

    pub fn values(&self, range: Range<usize>) -> Result<Tensor> {
        let (bytes, each, len) = (self.bytes()?, self.elements, self.format.bytes(self.elements));
        let mut values = Vec::with_capacity(range.len());
        for record in range.start / each..range.end.div_ceil(each) {
            let own = range.start.saturating_sub(record * each)..each.min(range.end - record * each);
            values.extend(self.format.values(&bytes.narrow(0, record * len, len)?, each, own)?);
        }
        Tensor::new(values, &Device::Cpu)
    }
}

impl Weights {
    /// Has an engine hold the frozen matrices of linear layers and experts in NF4, and quantize each as it loads it.
    /// Embeddings, heads and routers stay as they are. Those that bitsandbytes stored need no such call.
    pub fn quantized(self, format: Nf4) -> Self {
        Self { quantization: Some(format), ..self }
    }

    /// What [`quantized`](Self::quantized) was given.
    #[doc(hidden)]
    pub fn quantization(&self) -> Option<Nf4> {
        self.at_start().quantization
    }

    /// The format of the tensor `name`, if it is in NF4 already.
    pub(crate) fn nf4_of(&self, name: &str) -> Option<Nf4> {
        if let Source::Nf4(records) = &self.stored(name)?.source { Some(records.format) } else { None }
    }

    /// With the values that these tensors have in those formats.
    pub(crate) fn rounded<'a>(mut self, tensors: impl Iterator<Item = (&'a str, Nf4)>) -> Self {
        for (name, format) in tensors {
            let Some(own) = self.stored.as_mut().and_then(|all| Arc::make_mut(all).get_mut(name)) else { continue };
            if !matches!(own.source, Source::Nf4(_)) {
                let records = Records { format, elements: record_elements(&own.shape), from: From::Plain(own.clone()) };
                *own = Stored::new(own.shape.clone(), DType::F32, &own.file, Source::Nf4(Arc::new(records)));
            }
        }
        self
    }

    /// Fills the u8 view `out` with the bytes of a tensor's records from `first` on. A record's scales depend on all its
    /// values, so one that a shard's boundary cuts is made whole on both sides.
    pub(crate) fn read_records(&self, tensor: &Wanted, format: Nf4, first: usize, out: &Tensor) -> Result<()> {
        let (elements, end) = (record_elements(tensor.shape), first + out.elem_count());
        let len = format.bytes(elements);
        for index in first / len..end.div_ceil(len) {
            let record = match self.stored(tensor.name).map(|stored| &stored.source) {
                Some(Source::Nf4(records)) => {
                    records.bytes().and_then(|all| all.narrow(0, index * len, len)?.to_device(out.device()))
                }
                _ => {
                    let values = kernels::empty(elements, DType::F32, out.device())?;
                    self.read(tensor, index * elements, &values).and_then(|()| format.quantize(&values))
                }
            };
            let record = record.map_err(|error| error.context(format!("tensor {}", tensor.name)))?;
            let own = first.max(index * len)..end.min((index + 1) * len);
            out.slice_set(&record.narrow(0, own.start - index * len, own.len())?, 0, own.start - first)?;
        }
        Ok(())
    }
}
