//! Tensors of more than 2³¹ elements, and on a GPU 2³², where a 32-bit index would wrap.

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Activation, Attention, Dropout, Lookup, Qkv, Rotation, Segments, Target};

use crate::support::*;

const WIDTH: usize = 1 << 14;
/// The rows that lie past that.
const TAIL: usize = 64;

type Op<'a> = Box<dyn Fn(&Tensor) -> Result<Tensor> + 'a>;

fn tail(all: &Tensor) -> Result<Tensor> {
    all.narrow(0, all.dim(0)? - TAIL, TAIL)
}

fn like(x: &Tensor) -> Result<Tensor> {
    kernels::empty(x.shape(), x.dtype(), x.device())
}

fn overwritten(tensor: &Tensor) -> Target {
    Target { tensor: tensor.clone(), accumulate: false }
}

/// Forward and backward, with the tail as a sample of its own.
fn attention(x: &Tensor) -> Result<Tensor> {
    let segments = Segments::new(&vec![TAIL; x.dim(0)? / TAIL], x.device())?;
    let attention = Attention { scale: 0.5, causal: true, ..Attention::new(1, 1, 64, segments.clone(), segments) };
    let views =
        |of: &Tensor| Result::Ok(Qkv { q: of.narrow(1, 0, 64)?, k: of.narrow(1, 64, 64)?, v: of.narrow(1, 128, 64)? });
    let (grads, (output, lse)) = (like(x)?, attention.forward(&views(x)?)?);
    attention.backward(&views(x)?, &output, &lse, &output, &views(&grads)?)?;
    grads.narrow(1, 0, 192)
}

/// Ops whose last rows depend on their input's last rows alone. `rope` comes last: it writes its input.
fn ops(backend: &Backend) -> Vec<(&'static str, Op<'_>)> {
    let from_end = |x: &Tensor| x.dim(0).map(|rows| (0..rows as u32).rev().collect::<Vec<_>>());
    vec![
        ("store", Box::new(|x| like(x).and_then(|out| kernels::store(x, None, &overwritten(&out)).map(|()| out)))),
        (
            "store_rows",
            Box::new(|x| {
                let out = like(x)?.narrow(1, 8, 64)?;
                overwritten(&out).store_rows(&x.narrow(1, 0, 64)?).map(|()| out)
            }),
        ),
        ("activate", Box::new(|x| kernels::activate(x, Activation::Silu, true))),
        ("rms_norm", Box::new(|x| Ok(kernels::rms_norm(x, &backend.random(WIDTH, 2)?, 1e-5)?.0))),
        (
            "dropout",
            Box::new(move |x| {
                let token_keys = Tensor::new(from_end(x)?, x.device())?;
                kernels::dropout(x, &Dropout { rate: 0.5, token_keys, place: 0 }, None)
            }),
        ),
        ("embedding", Box::new(move |x| kernels::embedding(x, &Lookup::new(&from_end(x)?[..TAIL], x.device())?))),
        ("matmul", Box::new(|x| kernels::matmul(x, &backend.random((WIDTH, 8), 3)?, None))),
        ("attention", Box::new(attention)),
        (
            "rope",
            Box::new(move |x| {
                kernels::rope(x, &Rotation::new(&from_end(x)?, &[0.3; 32], x.device())?).map(|()| x.clone())
            }),
        ),
    ]
}

#[test]
#[ignore = "takes 9 GB of memory, and 35 of a GPU's"]
fn rows_past_two_billion_elements_get_what_they_get_alone() -> Result<()> {
    for backend in backends()? {
        let rows = (1 << if backend.device.is_cpu() { 31 } else { 32 }) / WIDTH + TAIL;
        let large = kernels::empty((rows, WIDTH), backend.dtype, &backend.device)?;
        let alone = backend.random((TAIL, WIDTH), 1)?;
        // The CPU's untouched pages are zeros that take no memory.
        if !backend.device.is_cpu() {
            kernels::fill(&large, 0.0)?;
        }
        kernels::store(&alone, None, &overwritten(&tail(&large)?))?;
        let [squares, expected] = [&large, &alone].map(|x| {
            let total = Tensor::new(&[0f64], &backend.device)?;
            kernels::add_squares(x, &total).map(|()| total)
        });
        assert_close(&format!("squares on {backend:?}"), &squares?, &expected?, 1e-6)?;
        for (name, op) in ops(&backend) {
            let expected = op(&alone.copy()?)?;
            // A view would bring its whole storage to the host.
            let actual = like(&expected)?;
            overwritten(&actual).store_rows(&tail(&op(&large)?)?)?;
            assert_close(&format!("{name} on {backend:?}"), &actual, &expected, backend.tolerance())?;
        }
    }
    Ok(())
}
