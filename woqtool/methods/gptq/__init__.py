"""`--method gptq` and `quick`, which solve each layer against its Hessians."""
