"""The private code that does the work behind torch's public names, each as "module:name"."""

DYNAMO = "torch._dynamo.symbolic_convert:InstructionTranslator"  # every capture makes one
AOT_AUTOGRAD = "torch._functorch.aot_autograd:create_aot_state"

# Whoever may not call a key may not call these either, since they do its job without it.
ENGINES = {
    "torch:compile": (DYNAMO,),
    "torch._functorch.partitioners:min_cut_rematerialization_partition": (
        "torch._functorch.partitioners:solve_min_cut",
    ),
    "torch._inductor.compile_fx:compile_fx_inner": ("torch._inductor.graph:GraphLowering",),
    "torch.export:ExportedProgram.module": (
        "torch.export._unlift:_unlift_exported_program_lifted_states",
        "torch.export._unlift:_unlift",
        "torch.export._unlift:_insert_copy_for_mutations",
        "torch.export.unflatten:UnflattenedModule",
        "torch.export.unflatten:_inplace_buffer_and_input_mutations",
        "torch.export:ExportedProgram._graph_module_flat_inputs",
    ),
    "torch.nn.utils:fuse_conv_bn_weights": (
        "torch._inductor.fx_passes.efficient_conv_bn_eval:efficient_conv_bn_eval",
        "torch._inductor.fx_passes.efficient_conv_bn_eval:efficient_conv_bn_eval_decomposed",
    ),
}
