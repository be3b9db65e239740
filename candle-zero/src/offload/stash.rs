//! Activations that wait for their backward in host memory or on disk.
//!
//! ```text
//! rank's thread | forward 0 | forward 1  | forward 2  | loss | backward 2 | backward 1 | backward 0 |
//! storer                    | download 0 | download 1 | download 2
//! fetcher                                                    | upload 1   | upload 0   |
//! ```
//!
//! A block's tensors leave the device when the next block's are put, so the last block's never do.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use candle_core::{DType, Device, Result, Shape, Tensor, TensorId};
use candle_zero_kernels as kernels;
use parking_lot::Mutex;

use super::{Array, Offload, Ticket, chunk_len};
use crate::config::ZeroConfig;

/// Arrays of one chunk each.
type Pages = Vec<Arc<Array>>;

pub(crate) struct Stash {
    config: ZeroConfig,
    device: Device,
    /// Started at the first use. Its threads are its own: the state's are busy with the update during the forward.
    offload: Mutex<Option<Arc<Offload>>>,
    /// Those that are not in use, by length and type. Pinning is too slow to do in every step.
    spare: Mutex<HashMap<(usize, DType), Pages>>,
    /// For each micro-batch that is under way.
    latest: Mutex<HashMap<ThreadId, Weak<Bundle>>>,
}

/// One tensor, which consecutive blocks may share, as a decoder's do the encoder's output.
struct Item {
    stash: Arc<Stash>,
    id: TensorId,
    shape: Shape,
    dtype: DType,
    /// Empty if the tensor stays on the device.
    pages: Pages,
    /// `None` while it is away, and else with the copy that is reading or filling it.
    present: Mutex<Option<(Tensor, Ticket<()>)>>,
}

struct Bundle {
    items: Vec<Arc<Item>>,
    /// Of the block before, whose backward comes next.
    earlier: Weak<Bundle>,
}

/// One block's tensors.
pub(crate) struct Stashed(Arc<Bundle>);

impl Stash {
    pub fn new(config: &ZeroConfig, device: &Device) -> Arc<Self> {
        let (offload, spare, latest) = Default::default();
        Arc::new(Self { config: config.clone(), device: device.clone(), offload, spare, latest })
    }

    fn offload(&self) -> Result<Arc<Offload>> {
        match &mut *self.offload.lock() {
            Some(offload) => Ok(offload.clone()),
            none => Ok(none.insert(Arc::new(Offload::new(&self.config, &self.device)?)).clone()),
        }
    }

    /// Few lengths, so that batches of different sizes can reuse each other's pages.
    fn page_len(&self, shape: &Shape) -> usize {
        shape.elem_count().next_power_of_two().min(chunk_len(&self.config))
    }

    /// Starts to copy `tensors` out, each given with its identity in the model's code.
    pub fn put(self: &Arc<Self>, tensors: Vec<(TensorId, Tensor)>) -> Result<Stashed> {
        let thread = std::thread::current().id();
        self.latest.lock().retain(|_, bundle| bundle.strong_count() > 0);
        let earlier = self.latest.lock().remove(&thread).unwrap_or_default();
        let mut before = earlier.upgrade().map(|bundle| bundle.items.clone()).unwrap_or_default();
        let item = |(id, tensor)| match before.iter().position(|item| item.id == id) {
            Some(shared) => Ok(before.swap_remove(shared)),
            None => Item::send(self, id, tensor).map(Arc::new),
        };
        let bundle = Arc::new(Bundle { items: tensors.into_iter().map(item).collect::<Result<_>>()?, earlier });
        before.iter().try_for_each(|item| item.evict())?;
        self.latest.lock().insert(thread, Arc::downgrade(&bundle));
        Ok(Stashed(bundle))
    }
}

impl Stashed {
    /// Also starts to bring back the tensors of the block before.
    pub fn take(self) -> Result<Vec<Tensor>> {
        let own = self.0.items.iter().map(|item| item.request()).collect::<Result<Vec<_>>>()?;
        let earlier = self.0.earlier.upgrade();
        earlier.iter().flat_map(|bundle| &bundle.items).try_for_each(|item| item.request().map(drop))?;
        own.into_iter().map(|(tensor, copy)| copy.wait("waiting for activations").map(|()| tensor)).collect()
    }
}

/// Each page with its part of `tensor`.
fn paired(pages: &[Arc<Array>], page_len: usize, tensor: &Tensor) -> Result<Vec<(Arc<Array>, Tensor)>> {
    let (flat, len) = (tensor.flatten_all()?, tensor.elem_count());
    let pair =
        |(page, start): (&Arc<Array>, usize)| Ok((page.clone(), flat.narrow(0, start, page_len.min(len - start))?));
    pages.iter().zip((0..len).step_by(page_len)).map(pair).collect()
}

impl Item {
    fn send(stash: &Arc<Stash>, id: TensorId, tensor: Tensor) -> Result<Self> {
        let (shape, dtype, offload) = (tensor.shape().clone(), tensor.dtype(), stash.offload()?);
        // Ids and masks are small, and a strided view's memory belongs to something else.
        let travels = matches!(dtype, DType::F32 | DType::BF16 | DType::F16) && tensor.is_contiguous();
        let page_len = stash.page_len(&shape);
        let page = |_| {
            let spare = stash.spare.lock().entry((page_len, dtype)).or_default().pop();
            spare.map_or_else(|| offload.array(stash.config.offload_activations, page_len, dtype, true), Ok)
        };
        let count = if travels { shape.elem_count().div_ceil(page_len) } else { 0 };
        let pages = (0..count).map(page).collect::<Result<Vec<_>>>()?;
        let copy = if pages.is_empty() {
            Ticket::done(())
        } else {
            let (parts, transfer) = (paired(&pages, page_len, &tensor)?, offload.route.transfer()?);
            offload.storer.run("download of activations", move || {
                parts.iter().try_for_each(|(page, part)| {
                    let chunk = page.blank(0)?.narrow(0, 0, part.elem_count())?;
                    transfer.copy(part, &chunk).and_then(|()| page.write(0, &chunk))
                })
            })
        };
        Ok(Self { stash: stash.clone(), id, shape, dtype, pages, present: Mutex::new(Some((tensor, copy))) })
    }

    /// Waits for the copy, which bounds the device memory that activations hold.
    fn evict(&self) -> Result<()> {
        let present = self.present.lock().take_if(|_| !self.pages.is_empty());
        present.map_or(Ok(()), |(_, copy)| copy.wait("waiting for a download"))
    }

    fn request(&self) -> Result<(Tensor, Ticket<()>)> {
        let mut present = self.present.lock();
        if let Some(present) = &*present {
            return Ok(present.clone());
        }
        let (tensor, offload) = (kernels::empty(&self.shape, self.dtype, &self.stash.device)?, self.stash.offload()?);
        let (parts, transfer) =
            (paired(&self.pages, self.stash.page_len(&self.shape), &tensor)?, offload.route.transfer()?);
        let copy = offload.fetcher.run("upload of activations", move || {
            let upload = |(page, part): &(Arc<Array>, Tensor)| {
                transfer.copy(&page.read(0)?.narrow(0, 0, part.elem_count())?, part)
            };
            parts.iter().try_for_each(upload)
        });
        Ok(present.insert((tensor, copy)).clone())
    }
}

impl Drop for Item {
    fn drop(&mut self) {
        // No copy may be using the pages when another tensor gets them.
        _ = self.evict();
        let class = (self.stash.page_len(&self.shape), self.dtype);
        self.stash.spare.lock().entry(class).or_default().append(&mut self.pages);
    }
}
