use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Target, add_on_host, add_squares, empty, fill, host, store};

use crate::support::*;

/// Counts and offsets: empty, odd, aligned with a tail, and several tasks' worth.
pub const FLAT_CASES: [(usize, usize); 6] = [(0, 0), (1, 1), (57, 3), (57, 8), (4096, 0), (70_001, 16)];

/// Each device in all types, which the flat ops take on the CPU too.
pub fn storages() -> Result<Vec<[Backend; 3]>> {
    let devices = backends()?.into_iter().filter(|backend| backend.dtype == DType::F32);
    Ok(devices.map(|f32| [DType::BF16, DType::F16, DType::F32].map(|dtype| Backend { dtype, ..f32.clone() })).collect())
}

#[test]
fn fill_sets_exactly_its_view() -> Result<()> {
    for backend in storages()?.concat() {
        for (count, offset) in FLAT_CASES {
            let out = Output::new(&backend, count, offset, false)?;
            fill(&out.target.tensor, -2.5)?;
            out.assert_got(&format!("{backend:?}, {count}"), &Tensor::new(vec![-2.5f32; count], &Device::Cpu)?, 0.0)?;
        }
    }
    Ok(())
}

#[test]
fn a_large_empty_tensor_is_zero_on_the_cpu() -> Result<()> {
    let large = empty((9, 1 << 20), DType::F32, &Device::Cpu)?;
    assert!(host::read(&large, |all: &[f32]| all.len() == 9 << 20 && all.iter().all(|&value| value == 0.0))?);
    Ok(())
}

#[test]
fn store_scales_converts_and_adds() -> Result<()> {
    for types in storages()? {
        let scale = Tensor::new(&[9f32, 0.3], &types[0].device)?.narrow(0, 1, 1)?;
        for (from, to) in types.iter().flat_map(|from| types.iter().map(move |to| (from, to))) {
            for (count, offset) in FLAT_CASES {
                let what = format!("{count} from {from:?} to {to:?}");
                let source = from.place_at(&random(count, 1)?, offset)?;
                let out = Output::new(to, count, offset, false)?;
                store(&source, None, &out.target)?;
                out.assert_got(&what, &on_host(&to.place(&on_host(&source)?)?)?, 0.0)?;
                for accumulate in [false, true] {
                    let out = Output::new(to, count, offset, accumulate)?;
                    store(&source, Some(&scale), &out.target)?;
                    out.assert_got(&what, &(on_host(&source)? * 0.3)?, to.tolerance())?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn store_rows_changes_only_its_columns() -> Result<()> {
    for backend in backends()? {
        for (rows, first, width, accumulate) in
            [(33, 8, 16, false), (33, 16, 8, true), (5, 3, 7, true), (0, 1, 2, false)]
        {
            let (source, out) = (backend.random((33, 40), 1)?, backend.random((33, 24), 2)?);
            let part = |all: &Tensor| all.narrow(0, 0, rows)?.narrow(1, first, width);
            let (added, mut expected) = (on_host(&source)?.to_vec2::<f32>()?, on_host(&out)?.to_vec2::<f32>()?);
            for (row, column) in (0..rows).flat_map(|row| (first..first + width).map(move |column| (row, column))) {
                expected[row][column] = f32::from(accumulate) * expected[row][column] + added[row][column];
            }
            Target { tensor: part(&out)?, accumulate }.store_rows(&part(&source)?)?;
            let expected = on_host(&backend.place(&Tensor::new(expected, &Device::Cpu)?)?)?;
            assert_close(&format!("{rows} x {width} on {backend:?}"), &out, &expected, 0.0)?;
        }
    }
    Ok(())
}

#[test]
fn store_rounds_ties_to_even_and_keeps_what_is_not_finite() -> Result<()> {
    for [bf16, _, f32] in storages()? {
        let source = [257.0, 259.0, f32::MAX, f32::NEG_INFINITY, f32::from_bits(0x7fff_ffff)];
        let out = Target { tensor: empty(5, DType::BF16, &bf16.device)?, accumulate: false };
        store(&Tensor::new(&source, &f32.device)?, None, &out)?;
        let got = values(&out.tensor)?;
        assert_eq!(got[..4], [256.0, 260.0, f32::INFINITY, f32::NEG_INFINITY]);
        assert!(got[4].is_nan());
        assert_refused(store(&out.tensor, None, &out), "share its storage");
        assert_refused(store(&f32.random(4, 1)?, None, &out), "must have 4 elements");
    }
    Ok(())
}

/// Every f16, the midpoint to the next one, and that midpoint's neighbours in f32.
#[test]
fn store_converts_to_and_from_f16_as_candle_does() -> Result<()> {
    let all = Tensor::from_iter((0..=u16::MAX).map(half::f16::from_bits), &Device::Cpu)?;
    let exact = values(&all)?;
    let midpoints = exact.windows(2).map(|pair| pair[0].midpoint(pair[1])).chain([65520.0, 1e5, f32::MIN, 1e-40]);
    let near = midpoints.flat_map(|middle| [middle.next_down(), middle, middle.next_up()]);
    let wide = Tensor::from_iter(near.chain(exact.iter().copied()), &Device::Cpu)?;
    let bits = |tensor: &Tensor| -> Result<Vec<_>> {
        Ok(values(tensor)?.into_iter().map(|value| (!value.is_nan()).then_some(value.to_bits())).collect())
    };
    for [_, f16, f32] in storages()? {
        for (source, to) in [(&all, f32), (&wide, f16)] {
            let out = Target { tensor: empty(source.shape(), to.dtype, &to.device)?, accumulate: false };
            store(&source.to_device(&to.device)?, None, &out)?;
            let wrong = bits(&out.tensor)?.into_iter().zip(bits(&to.place(source)?)?).find(|(got, want)| got != want);
            assert_eq!(wrong, None, "{to:?}");
        }
    }
    Ok(())
}

#[test]
fn squares_add_to_one_element_of_the_total() -> Result<()> {
    for backend in storages()?.concat() {
        for (count, offset) in FLAT_CASES {
            let x = backend.place_at(&random(count, 1)?, offset)?;
            let expected = 2.0 + values(&x)?.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
            let totals = Tensor::new(&[1f64, 2.0, 2.0], &backend.device)?;
            add_squares(&x, &totals.narrow(0, 1, 1)?)?;
            add_squares(&x, &totals.narrow(0, 2, 1)?)?;
            let got = totals.to_vec1::<f64>()?;
            assert!((got[1] - expected).abs() < 1e-7 * expected, "{backend:?}, {count}: {got:?} for {expected}");
            assert_eq!((got[0], got[2]), (1.0, got[1]));
        }
    }
    Ok(())
}

#[test]
fn the_host_adds_in_f32_and_squares_the_sum() -> Result<()> {
    let types @ [.., wide] = &storages()?[0];
    for (from, (count, offset)) in types.iter().flat_map(|from| FLAT_CASES.map(|case| (from, case))) {
        let (addend, sum) = (from.place_at(&random(count, 1)?, offset)?, Output::new(wide, count, offset, true)?);
        let got = add_on_host(&addend, &sum.target.tensor)?;
        sum.assert_got(&format!("{from:?}, {count}"), &on_host(&addend)?, 0.0)?;
        let expected: f64 = values(&sum.target.tensor)?.iter().map(|&x| f64::from(x).powi(2)).sum();
        assert!((got - expected).abs() <= 1e-12 * expected, "{from:?}, {count}: {got} for {expected}");
    }
    Ok(())
}

#[test]
fn host_access_sees_a_view_and_checks_it() -> Result<()> {
    let buffer = Tensor::new(&[[1u32, 2], [3, 4], [5, 6]], &Device::Cpu)?;
    host::write(&buffer.get(1)?, |row: &mut [u32]| row.reverse())?;
    assert_eq!(host::read(&buffer.narrow(0, 1, 2)?, <[u32]>::to_vec)?, [4, 3, 5, 6]);
    assert_refused(host::read(&buffer, <[f32]>::len), "expected F32");
    assert_refused(host::write(&buffer, |all: &mut [f32]| all.len()), "expected F32");
    assert_refused(host::read(&buffer.t()?, <[u32]>::len), "contiguous");
    Ok(())
}
