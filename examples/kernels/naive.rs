// C = alpha * A @ B + beta * C, with the arguments of cblas_sgemm. It takes only row-major matrices.
//
//     rustc -O --crate-type=cdylib naive.rs -o naive.so
//     anygemm check naive.so:naive
#[no_mangle]
pub unsafe extern "C" fn naive(
    _order: i32, _transpose_a: i32, _transpose_b: i32, m: i32, n: i32, k: i32,
    alpha: f32, a: *const f32, lda: i32, b: *const f32, ldb: i32, beta: f32, c: *mut f32, ldc: i32,
) {
    let at = |row: i32, pitch: i32, column: i32| row as isize * pitch as isize + column as isize;
    for row in 0..m {
        for column in 0..n {
            let sum: f32 = (0..k).map(|i| *a.offset(at(row, lda, i)) * *b.offset(at(i, ldb, column))).sum();
            let result = c.offset(at(row, ldc, column));
            *result = alpha * sum + beta * *result;
        }
    }
}
