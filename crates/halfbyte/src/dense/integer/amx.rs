//! The dot products of two blocks on Intel's tile unit, AMX. Rust has no stable intrinsics for it.
#![allow(unsafe_code)]

use super::Dots;
use super::operand::Block;
use crate::Kernels;
use crate::cpu::InstructionSet;
use crate::dense::panels::PANEL_VECTORS;
use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;
use std::sync::LazyLock;

/// Whether the processor has tiles of bytes, and Linux lets this process use them.
static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
    const TILE_AND_INT8: u32 = 0b11 << 24;
    const ARCH_PRCTL: i64 = 158;
    const REQUEST_PERMISSION: i64 = 0x1023;
    const TILE_DATA: i64 = 18;
    if __cpuid_count(7, 0).edx & TILE_AND_INT8 != TILE_AND_INT8 {
        return false;
    }
    let result: i64;
    // SAFETY: this request touches no memory. See <https://docs.kernel.org/arch/x86/xstate.html>.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => result,
            in("rdi") REQUEST_PERMISSION,
            in("rsi") TILE_DATA,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    result == 0
});

/// Palette 1, with eight tiles of 16 rows of 64 bytes.
static CONFIG: [u8; 64] = {
    let mut config = [0; 64];
    let mut tile = 0;
    config[0] = 1;
    while tile < 8 {
        config[16 + 2 * tile] = 64;
        config[48 + tile] = 16;
        tile += 1;
    }
    config
};

/// Proof that this thread's tiles are configured. A thread holds one at a time.
pub(super) struct Amx(PhantomData<*const ()>);

impl Amx {
    /// The unit goes with the VNNI kernels, so asking for lesser ones turns it off.
    pub(super) fn start(kernels: Kernels) -> Option<Self> {
        if !matches!(kernels.0, InstructionSet::Avx512Vnni(_)) || !*IS_USABLE {
            return None;
        }
        // SAFETY: the unit is usable, and the instruction reads the 64 bytes of a valid config.
        unsafe { asm!("ldtilecfg [{}]", in(reg) CONFIG.as_ptr(), options(nostack, readonly)) };
        Some(Self(PhantomData))
    }

    pub(super) fn fill(&self, left: &Block, rights: &[Block; PANEL_VECTORS], dots: &mut Dots) {
        let count = left.tiles.len();
        assert!(count > 0 && rights.iter().all(|right| right.tiles.len() == count));
        // SAFETY: `self` proves the configuration. Each operand has `count` tiles of 1024 bytes,
        // and the three stores fill the 16 rows of 192 bytes that `dots` has.
        unsafe {
            asm!(
                "tilezero tmm0",
                "tilezero tmm1",
                "tilezero tmm2",
                "2:",
                "tileloaddt1 tmm3, [{left} + {stride}]",
                "tileloadd tmm4, [{first} + {stride}]",
                "tdpbssd tmm0, tmm3, tmm4",
                "tileloadd tmm5, [{second} + {stride}]",
                "tdpbssd tmm1, tmm3, tmm5",
                "tileloadd tmm6, [{third} + {stride}]",
                "tdpbssd tmm2, tmm3, tmm6",
                "add {left}, 1024",
                "add {first}, 1024",
                "add {second}, 1024",
                "add {third}, 1024",
                "dec {count}",
                "jnz 2b",
                "mov {stride}, 192",
                "tilestored [{dots} + {stride}], tmm0",
                "tilestored [{dots} + {stride} + 64], tmm1",
                "tilestored [{dots} + {stride} + 128], tmm2",
                left = inout(reg) left.tiles.as_ptr() => _,
                first = inout(reg) rights[0].tiles.as_ptr() => _,
                second = inout(reg) rights[1].tiles.as_ptr() => _,
                third = inout(reg) rights[2].tiles.as_ptr() => _,
                count = inout(reg) count => _,
                stride = inout(reg) 64usize => _,
                dots = in(reg) dots.0.as_mut_ptr(),
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _,
                options(nostack),
            );
        }
    }
}

impl Drop for Amx {
    fn drop(&mut self) {
        // SAFETY: `self` proves that the unit is usable.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}
