//! Flat arrays that several ranks have written, a piece each.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::{DType, Result, Shape, Tensor, bail};

use super::{Source, Stored, safetensors};

/// One array's pieces, each under the index of its first element.
#[derive(Default)]
pub(crate) struct Pieces(BTreeMap<usize, Stored>);

impl Pieces {
    /// The name that a piece has in its file.
    pub fn key(array: &str, first: usize) -> String {
        format!("{array}@{first}")
    }

    pub(super) fn in_a_row(parts: Vec<Stored>) -> Self {
        let placed =
            |end: &mut usize, part: Stored| Some((std::mem::replace(end, *end + part.shape.elem_count()), part));
        Self(parts.into_iter().scan(0, placed).collect())
    }

    /// The arrays in these safetensors files, by name.
    pub fn index(files: impl Iterator<Item = PathBuf>) -> Result<BTreeMap<String, Arc<Self>>> {
        let mut arrays = BTreeMap::<String, Self>::new();
        for file in files.map(Arc::new) {
            for (key, piece) in safetensors::index(&file).map_err(|error| error.with_path(&*file))? {
                let parsed = key.rsplit_once('@').and_then(|(array, first)| Some((array, first.parse().ok()?)));
                let Some((array, first)) = parsed else { bail!("{}: {key} is no piece of an array", file.display()) };
                arrays.entry(array.to_owned()).or_default().0.insert(first, piece);
            }
        }
        Ok(arrays.into_iter().map(|(name, pieces)| (name, Arc::new(pieces))).collect())
    }

    /// The array's type and length, unless the pieces leave a gap, overlap or differ in type.
    pub fn form(&self) -> Option<(DType, usize)> {
        let dtype = self.0.values().next()?.dtype;
        let follow = |end, (&first, piece): (&usize, &Stored)| {
            (first == end && piece.dtype == dtype).then(|| end + piece.shape.elem_count())
        };
        Some((dtype, self.0.iter().try_fold(0, follow)?))
    }

    /// The elements in `range`, which is not empty, on the CPU.
    pub fn read(&self, range: Range<usize>) -> Result<Tensor> {
        let mut parts = Vec::new();
        for (&first, piece) in self.0.range(..range.end) {
            let (start, end) = (first.max(range.start), range.end.min(first + piece.shape.elem_count()));
            if let (Source::Safetensors { offset, .. }, true) = (&piece.source, start < end) {
                let part = safetensors::read(piece, *offset, start - first, end - start);
                parts.push(part.map_err(|error| error.with_path(&*piece.file))?);
            }
        }
        Tensor::cat(&parts, 0)
    }

    /// The array as a tensor of this shape, which was found in `folder`.
    pub(super) fn into_stored(self: Arc<Self>, shape: Shape, folder: &Arc<PathBuf>) -> Stored {
        Stored::new(shape, DType::F32, folder, Source::Pieces(self))
    }
}
