//! Keeps libxdp's three BPF programs, which are GPL-2.0, out of the binary.
//!
//! libxdp finds them through a table of these symbols, so the linker cannot drop them as unused.
//! With the symbols defined here, it takes nothing from the objects that hold them. libxdp is then
//! unable to load a program of its own, which we never ask of it.

macro_rules! empty {
    ($($name:ident)*) => {$(
        // SAFETY: libxdp only takes each symbol's address, and passes the length between a start
        // and an end to libbpf. That refuses a length of 0.
        std::arch::global_asm!(concat!(
            ".pushsection .rodata.qxdp_omitted, \"a\"\n",
            ".globl ", stringify!($name), "\n",
            stringify!($name), ":\n",
            ".popsection",
        ));
    )*};
}

empty! {
    _binary_xdp_dispatcher_o_start _binary_xdp_dispatcher_o_end
    _binary_xsk_def_xdp_prog_o_start _binary_xsk_def_xdp_prog_o_end
    _binary_xsk_def_xdp_prog_5_3_o_start _binary_xsk_def_xdp_prog_5_3_o_end
}
