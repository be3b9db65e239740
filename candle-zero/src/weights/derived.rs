//! Weights that are made of others: renamed, grown, with an adapter laid over them, or with one merged in.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use super::{CHUNK, Source, Stored, Weights};
use crate::lora::{self, FILE_PREFIX, MAGNITUDES, MATRICES};

impl Weights {
    /// Each tensor under the names that `names_of` gives it: none, one or several.
    pub fn renamed(self, names_of: impl Fn(&str) -> Vec<String>) -> Self {
        let rename = |(name, stored): (&String, &Stored)| {
            names_of(name).into_iter().map(|name| (name, stored.clone())).collect::<Vec<_>>()
        };
        Self { stored: self.stored.map(|stored| Arc::new(stored.iter().flat_map(rename).collect())), ..self }
    }

    /// For a model with added tokens: a tensor of `old` rows may be asked for with `new`, which is no fewer. The rows
    /// that it gains are the mean of the others. Under LoRA such a tensor is trained, even if it gains none.
    #[doc(hidden)]
    pub fn with_vocabulary(self, old: usize, new: usize) -> Self {
        Self { vocabulary: Some((old, new)), ..self }
    }

    pub(crate) fn with_adapter_tensors(self, own: Self) -> Self {
        let stored = own.stored.unwrap_or_default();
        let in_model = |(name, stored): (&String, &Stored)| {
            (name.strip_prefix(FILE_PREFIX).unwrap_or(name).to_owned(), Stored { origin: None, ..stored.clone() })
        };
        Self { adapter: Some(Arc::new(stored.iter().map(in_model).collect())), ..self }
    }

    /// What decides which tensors are new or the adapter's, so that a resumed run trains the same ones.
    pub(super) fn at_start(&self) -> &Self {
        self.before_checkpoint.as_deref().unwrap_or(self)
    }

    /// Whether a stored adapter lies over them.
    pub fn has_adapter(&self) -> bool {
        self.at_start().adapter.is_some()
    }

    pub(crate) fn is_in_adapter(&self, name: &str) -> bool {
        self.at_start().adapter.as_ref().is_some_and(|adapter| adapter.contains_key(name))
    }

    pub(crate) fn adapter_dims(&self, name: &str) -> Option<&[usize]> {
        Some(self.at_start().adapter.as_ref()?.get(name)?.shape.dims())
    }

    pub(crate) fn keeping_in_f32(self, names: impl Iterator<Item = String>) -> Self {
        Self { in_f32: Arc::new(names.collect()), ..self }
    }

    pub(crate) fn adapter_names(&self) -> impl Iterator<Item = &str> {
        self.adapter.iter().flat_map(|adapter| adapter.keys()).map(String::as_str)
    }

    /// Fails if there is an adapter that lacks the tensor `name`, or if that is stored with another shape.
    pub(crate) fn check_adapter(&self, name: &str, shape: &Shape) -> Result<()> {
        if let Some(adapter) = self.adapter.as_ref().filter(|adapter| !adapter.contains_key(name)) {
            let file = adapter.values().next().map_or("the adapter".into(), |other| other.file.to_string_lossy());
            bail!("tensor {FILE_PREFIX}{name} is not in {file}: check that the adapter belongs to this model");
        }
        self.stored(name).map_or(Ok(()), |_| self.check(name, shape))
    }

    /// Whether the base has tensors, but none under this prefix.
    pub(crate) fn lacks(&self, module: &str) -> bool {
        let (start, prefix) = (self.at_start(), format!("{module}."));
        start.stored.is_some() && !start.names().any(|name| name.starts_with(&prefix))
    }

    /// Whether the tensor `name` of this shape has a row for each token of a vocabulary that was added to.
    pub(crate) fn has_added_tokens(&self, name: &str, shape: &Shape) -> bool {
        let start = self.at_start();
        let stored = start.shape(name).and_then(|stored| stored.dims().split_first());
        match (start.vocabulary, stored, shape.dims().split_first()) {
            (Some(rows), Some((&old, row)), Some((&new, wanted))) => rows == (old, new) && row == wanted,
            _ => false,
        }
    }

    /// The tensors with these names, but for adapters' matrices, whose product is added to their layer's weight.
    /// `layer_of` gives the layer that a tensor's adapter would be named after, and whether the tensor is transposed.
    pub(crate) fn merged(
        &self,
        names: &[&str],
        scale: f64,
        layer_of: impl Fn(&str) -> Option<(String, bool)>,
    ) -> Result<Self> {
        let merge = |name: &str| {
            let base = self.stored(name)?.clone();
            let merged = layer_of(name).and_then(|(layer, transposed)| {
                let [a, b] = MATRICES.map(|end| self.stored(&format!("{layer}{end}")).cloned());
                let magnitudes = self.stored(&format!("{layer}{MAGNITUDES}")).cloned();
                let merge = Merge { base: base.clone(), a: a?, b: b?, magnitudes, scale, transposed };
                Some(Stored::new(base.shape.clone(), base.dtype, &base.file, Source::Merged(Arc::new(merge))))
            });
            let stored = merged.unwrap_or(base);
            Some((name.to_owned(), stored))
        };
        let stored: BTreeMap<_, _> =
            names.iter().copied().filter(|name| !lora::is_added(name)).filter_map(merge).collect();
        Ok(Self { unread: Arc::new(self.beside(names)?), ..Self::new(Some(stored), self.origin.clone()) })
    }
}

/// A weight, or a stack of experts' weights, plus its adapter's product.
pub(super) struct Merge {
    base: Stored,
    a: Stored,
    b: Stored,
    /// DoRA's lengths of the result's rows.
    magnitudes: Option<Stored>,
    scale: f64,
    transposed: bool,
}

impl Merge {
    /// With the adapter's matrices in memory, or under DoRA the whole result.
    pub fn opened(&self) -> Result<Source> {
        let loaded = |matrix: &Stored| {
            let values = matrix.opened()?.values(0..matrix.shape.elem_count())?.to_dtype(DType::F32)?;
            Result::Ok(Stored { source: Source::Memory(values), ..matrix.clone() })
        };
        let sum =
            Self { base: self.base.opened()?, a: loaded(&self.a)?, b: loaded(&self.b)?, magnitudes: None, ..*self };
        let Some(wanted) = &self.magnitudes else { return Ok(Source::Merged(Arc::new(sum))) };
        let (shape, inputs) = (&self.base.shape, usize::from(!self.transposed));
        let (sum, wanted) = (sum.values(0..shape.elem_count())?.reshape(shape)?, loaded(wanted)?);
        let lengths = sum.sqr()?.sum(inputs)?.sqrt()?.maximum(f32::MIN_POSITIVE)?;
        let gains = (wanted.values(0..lengths.elem_count())? / lengths)?.unsqueeze(inputs)?;
        Ok(Source::Memory(sum.broadcast_mul(&gains)?.flatten_all()?))
    }

    pub fn values(&self, range: Range<usize>) -> Result<Tensor> {
        let (Source::Memory(a), Source::Memory(b), None) = (&self.a.source, &self.b.source, &self.magnitudes) else {
            return Stored { source: self.opened()?, ..self.base.clone() }.values(range);
        };
        let (inputs, outputs) = (self.a.shape.dim(1)?, self.b.shape.dim(0)?);
        let (each, experts) = (inputs * outputs, self.base.shape.elem_count() / (inputs * outputs));
        let (a, b) = (a.reshape((experts, (), inputs))?, b.reshape((outputs, (), experts))?);
        let change = |expert: usize| {
            let own =
                range.start.max(expert * each) - expert * each..range.end.min((expert + 1) * each) - expert * each;
            let (a, b) = (a.get(expert)?, b.narrow(2, expert, 1)?.squeeze(2)?);
            let (left, right) = if self.transposed { (a.t()?, b.t()?) } else { (b, a) };
            let width = right.dim(1)?;
            let rows = own.start / width..own.end.div_ceil(width);
            let product = left.narrow(0, rows.start, rows.len())?.contiguous()?.matmul(&right.contiguous()?)?;
            product.flatten_all()?.narrow(0, own.start % width, own.len())? * self.scale
        };
        let changes = (range.start / each..range.end.div_ceil(each)).map(change).collect::<Result<Vec<_>>>()?;
        self.base.values(range)?.to_dtype(DType::F32)? + Tensor::cat(&changes, 0)?
    }
}

/// The elements in `range`, which lies past the end of the opened `table`, of rows that are the mean of its own.
pub(super) fn added_rows(table: &Stored, range: Range<usize>) -> Result<Tensor> {
    let (len, rows) = (table.shape.elem_count(), table.shape.dim(0)?);
    let mut sums = vec![0.0; len / rows];
    for start in (0..len).step_by(CHUNK) {
        let values = table.values(start..len.min(start + CHUNK))?.to_dtype(DType::F64)?.to_vec1::<f64>()?;
        (start..).zip(values).for_each(|(at, value)| sums[at % (len / rows)] += value);
    }
    Tensor::from_iter(range.map(|at| (sums[at % sums.len()] / rows as f64) as f32), &Device::Cpu)
}
